//! Finds a loaded library, and redirects its calls to others by rewriting its import table.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{io, slice};

use libc::{Elf64_Phdr, Elf64_Rela, Elf64_Sym, PROT_READ, PROT_WRITE, dl_phdr_info};

const DT_PLTRELSZ: i64 = 2;
const DT_STRTAB: i64 = 5;
const DT_SYMTAB: i64 = 6;
const DT_RELA: i64 = 7;
const DT_RELASZ: i64 = 8;
const DT_STRSZ: i64 = 10;
const DT_JMPREL: i64 = 23;
const DT_VERDEF: i64 = 0x6fff_fffc;

const _: () = assert!(usize::BITS == 64, "only 64-bit ELF is understood");

/// A loaded ELF object that stays loaded.
pub struct Image {
    base: usize,
    segments: &'static [Elf64_Phdr],
}

/// Shows `visit` each loaded object, with its name. None is unloaded meanwhile.
fn each_object(mut visit: &mut dyn FnMut(&CStr, Image)) {
    unsafe extern "C" fn step(info: *mut dl_phdr_info, _: usize, visit: *mut c_void) -> c_int {
        // SAFETY: the loader describes a loaded object, and hands back our own closure. The headers
        // live as long as the object, and only a lasting one is kept.
        unsafe {
            let (info, visit) = (&*info, &mut *visit.cast::<&mut dyn FnMut(&CStr, Image)>());
            let segments = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            visit(
                CStr::from_ptr(info.dlpi_name),
                Image { base: info.dlpi_addr as usize, segments },
            );
        }
        0
    }
    // SAFETY: `step` gets the closure that it expects.
    unsafe { libc::dl_iterate_phdr(Some(step), (&raw mut visit).cast()) };
}

/// The name and the address of each loaded object that defines symbols of this version.
pub fn defining(version: &CStr) -> Vec<(CString, usize)> {
    let mut found = Vec::new();
    each_object(&mut |name, image| {
        found.extend(image.defines(version).then(|| (name.into(), image.base)))
    });
    found
}

/// Whether a loaded object calls one of `functions`, and was built before they had `version`.
pub fn any_caller_predates(functions: &[&CStr], version: &CStr) -> bool {
    let mut found = false;
    each_object(&mut |_, image| {
        found |=
            image.imports().any(|(name, _)| functions.contains(&name)) && !image.mentions(version);
    });
    found
}

impl Image {
    /// The object that was loaded at `address`.
    ///
    /// # Safety
    ///
    /// That object is never unloaded.
    pub unsafe fn at(address: usize) -> Option<Self> {
        let mut found = None;
        each_object(&mut |_, image| {
            found = found.take().or((image.base == address).then_some(image))
        });
        found
    }

    pub fn address(&self) -> usize {
        self.base
    }

    fn defines(&self, version: &CStr) -> bool {
        /// `Elf64_Verdef`. `names` and `next` are offsets from it.
        #[repr(C)]
        struct Definition {
            _kind_and_hash: [u32; 3],
            names: u32,
            next: u32,
        }

        let (Some(mut at), Some(strings)) = (self.table(DT_VERDEF), self.table(DT_STRTAB)) else {
            return false;
        };
        loop {
            // SAFETY: the loader has walked the same list. A list of names starts with the first.
            let (name, next) = unsafe {
                let Definition { names, next, .. } = *(at as *const Definition);
                let offset = *((at + names as usize) as *const u32);
                (CStr::from_ptr((strings + offset as usize) as *const c_char), next)
            };
            if name == version || next == 0 {
                return name == version;
            }
            at += next as usize;
        }
    }

    /// Points each import for which `replacement` has a function at that function.
    ///
    /// # Safety
    ///
    /// Each replacement has the signature of the function that it is named for.
    pub unsafe fn rebind(
        &self,
        replacement: impl Fn(&[u8]) -> Option<*const ()>,
    ) -> io::Result<()> {
        for (name, relocation) in self.imports() {
            if let Some(function) = replacement(name.to_bytes()) {
                let slot = self.base + relocation.r_offset as usize;
                // SAFETY: the slot is aligned, writable meanwhile, and holds such a function.
                let store = || unsafe {
                    AtomicUsize::from_ptr(slot as _).store(function as usize, Ordering::Release);
                };
                self.while_writable(slot, store)?;
            }
        }
        Ok(())
    }

    /// Each relocation, with the name of its symbol.
    fn imports(&self) -> impl Iterator<Item = (&CStr, &Elf64_Rela)> {
        let tables = self.table(DT_SYMTAB).zip(self.table(DT_STRTAB));
        let lazy = self.relocations(DT_JMPREL, DT_PLTRELSZ);
        lazy.iter().chain(self.relocations(DT_RELA, DT_RELASZ)).filter_map(move |relocation| {
            let (symbols, names) = tables?;
            // SAFETY: the loader has relied on the same index and offset.
            let name = unsafe {
                let symbol =
                    &*(symbols as *const Elf64_Sym).add((relocation.r_info >> 32) as usize);
                CStr::from_ptr((names as *const c_char).add(symbol.st_name as usize))
            };
            Some((name, relocation))
        })
    }

    /// Whether a symbol or a version of this name could be in it.
    fn mentions(&self, name: &CStr) -> bool {
        let (Some(start), Some(len)) = (self.table(DT_STRTAB), self.dynamic(DT_STRSZ)) else {
            return false;
        };
        // SAFETY: the dynamic segment says that the strings lie there.
        let strings = unsafe { slice::from_raw_parts(start as *const u8, len) };
        strings.split(|&byte| byte == 0).any(|string| string.ends_with(name.to_bytes()))
    }

    fn while_writable(&self, address: usize, write: impl FnOnce()) -> io::Result<()> {
        // SAFETY: takes no pointers.
        let page_size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        let page_of = |address: usize| address & !(page_size - 1);
        let page = page_of(address);
        // The loader seals whole pages only, rounding both ends down.
        let sealed = self
            .ranges(libc::PT_GNU_RELRO)
            .any(|range| (page_of(range.start)..page_of(range.end)).contains(&page));
        let protect = |protection| {
            // SAFETY: a page of data, which stays readable throughout.
            let failed = sealed && unsafe { libc::mprotect(page as _, page_size, protection) } != 0;
            if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
        };
        protect(PROT_READ | PROT_WRITE)?;
        write();
        protect(PROT_READ)
    }

    fn ranges(&self, kind: u32) -> impl Iterator<Item = Range<usize>> {
        self.segments.iter().filter(move |segment| segment.p_type == kind).map(|segment| {
            let start = self.base + segment.p_vaddr as usize;
            start..start + segment.p_memsz as usize
        })
    }

    fn dynamic(&self, wanted: i64) -> Option<usize> {
        let range = self.ranges(libc::PT_DYNAMIC).next()?;
        let len = range.len() / size_of::<[i64; 2]>();
        // SAFETY: the dynamic segment is mapped, and is an array of tags with values.
        let entries = unsafe { slice::from_raw_parts(range.start as *const [i64; 2], len) };
        entries.iter().find(|[tag, _]| *tag == wanted).map(|[_, value]| *value as usize)
    }

    /// Some loaders turn the tables' offsets into addresses, and some leave them.
    fn table(&self, tag: i64) -> Option<usize> {
        self.dynamic(tag).map(|value| if value < self.base { self.base + value } else { value })
    }

    fn relocations(&self, table: i64, size: i64) -> &[Elf64_Rela] {
        let (Some(table), Some(size)) = (self.table(table), self.dynamic(size)) else { return &[] };
        // SAFETY: the dynamic segment says that the table lies there.
        unsafe { slice::from_raw_parts(table as _, size / size_of::<Elf64_Rela>()) }
    }
}
