//! Every registered range of the process, and which of its pages are lost.
//!
//! The allocator takes the registry's lock while it holds its own. So nothing is allocated or freed
//! under this one, which is why the tree is intrusive.

use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, fence};
use std::sync::{Arc, Mutex, PoisonError};

use intrusive_collections::{Bound, KeyAdapter, RBTree, RBTreeAtomicLink, intrusive_adapter};

use crate::sys::{self, page_size};
use crate::threads;

/// Where [`root`] lies, once [`hide_from_children`] has moved it.
static HIDDEN_ROOT: AtomicPtr<AtomicPtr<Registry>> = AtomicPtr::new(null_mut());

/// A range's place in the registry, which it leaves when the last clone is dropped.
#[derive(Clone)]
pub struct Registration {
    entry: Arc<Entry>,
    _place: Option<Arc<Place>>,
}

struct Place {
    entry: Arc<Entry>,
    registry: &'static Registry,
}

struct Entry {
    /// Whether an access must look at `lost`.
    suspect: AtomicBool,
    /// Page numbers.
    pages: Range<usize>,
    /// A bit for each page.
    lost: Box<[AtomicU64]>,
    link: RBTreeAtomicLink,
}

intrusive_adapter!(ByPlace = Arc<Entry>: Entry { link => RBTreeAtomicLink });

/// Entries are sorted by their size class and then by their first page. Within a class, those that
/// reach a page all start shortly before it, so a search need not pass over the rest.
impl KeyAdapter<'_> for ByPlace {
    type Key = (u32, usize);

    fn get_key(&self, entry: &Entry) -> Self::Key {
        (entry.pages.len().ilog2(), entry.pages.start)
    }
}

struct Registry(Mutex<RBTree<ByPlace>>);

/// Marks the registered pages among `addresses` as lost, and returns once nothing touches them.
pub fn lose(addresses: Range<usize>) {
    let pages = pages_of(&addresses);
    if visit(&pages, |entry| entry.lose(&pages)) {
        let size = page_size();
        threads::wait_for_accesses(&(pages.start * size..pages.end.saturating_mul(size)));
    }
}

/// Whether any page among `addresses` is registered.
pub fn overlaps(addresses: &Range<usize>) -> bool {
    visit(&pages_of(addresses), |_| {})
}

/// Starts afresh in a forked child, where a thread that is gone may hold the lock or be in an access.
/// The child's devices cannot reach the parent's regions.
pub fn forget_all() {
    root().store(null_mut(), Release);
}

/// Has the kernel do [`forget_all`] as it forks. A fork handler is too late for those that were
/// installed before it, and `_Fork` and `clone` run none. Call it before the first registration.
pub fn hide_from_children() {
    let (protection, flags) =
        (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    let arguments = [0, page_size(), protection as usize, flags as usize, usize::MAX, 0];
    // SAFETY: the mapping is new, and the advice concerns it alone.
    unsafe {
        let Ok(page) = sys::call(libc::SYS_mmap, arguments) else { return };
        let _ = sys::call(libc::SYS_madvise, [page, page_size(), libc::MADV_WIPEONFORK as usize]);
        HIDDEN_ROOT.store(page as *mut _, Release);
    }
}

/// Null until the first registration, and again in a forked child. A registry is never freed.
fn root() -> &'static AtomicPtr<Registry> {
    static PLAIN_ROOT: AtomicPtr<Registry> = AtomicPtr::new(null_mut());
    // SAFETY: the page is never unmapped, and its zeros are a null pointer.
    unsafe { HIDDEN_ROOT.load(Acquire).as_ref() }.unwrap_or(&PLAIN_ROOT)
}

/// Shows `look` each entry that has one of `pages`, and returns whether there was any.
fn visit(pages: &Range<usize>, look: impl Fn(&Entry)) -> bool {
    let Some(registry) = Registry::existing().filter(|_| !pages.is_empty()) else { return false };
    registry.locked(|tree| {
        let class_from = |class| {
            let first = tree.lower_bound(Bound::Included(&(class, 0))).get()?;
            Some(first.pages.len().ilog2())
        };
        let mut any = false;
        for class in std::iter::successors(class_from(0), |class| class_from(class + 1)) {
            let (from, to) = ((class, pages.start.saturating_sub(2 << class)), (class, pages.end));
            let near = tree.range(Bound::Included(&from), Bound::Excluded(&to));
            for entry in near.filter(|entry| entry.pages.end > pages.start) {
                look(entry);
                any = true;
            }
        }
        any
    })
}

/// The numbers of the pages that hold any of `addresses`.
fn pages_of(addresses: &Range<usize>) -> Range<usize> {
    let size = page_size();
    if addresses.is_empty() { 0..0 } else { addresses.start / size..addresses.end.div_ceil(size) }
}

impl Registration {
    /// An empty range takes no place, and loses nothing.
    pub fn new(addresses: Range<usize>) -> Self {
        let pages = pages_of(&addresses);
        // Where one thread cannot fence the others, each access has to fence itself. And a tool
        // that checks accesses sees only the C library's copies, not our short ones.
        let needs_care = !sys::can_fence_all_threads() || crate::checkers::watch_accesses();
        let entry = Arc::new(Entry {
            suspect: AtomicBool::new(!pages.is_empty() && needs_care),
            lost: (0..pages.len().div_ceil(64)).map(|_| AtomicU64::new(0)).collect(),
            pages,
            link: RBTreeAtomicLink::new(),
        });
        let _place = (!addresses.is_empty()).then(|| {
            let registry = Registry::get();
            registry.locked(|tree| {
                tree.insert(entry.clone());
            });
            Arc::new(Place { entry: entry.clone(), registry })
        });
        Self { entry, _place }
    }

    /// If not, no page is lost.
    #[inline]
    pub fn is_suspect(&self) -> bool {
        self.entry.suspect.load(Relaxed)
    }

    #[inline]
    pub fn any_lost(&self, addresses: Range<usize>) -> bool {
        self.is_suspect() && self.entry.any_lost(addresses)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if Registry::existing().is_some_and(|registry| std::ptr::eq(registry, self.registry)) {
            // SAFETY: `Registration::new` put the entry into this tree, and nothing else takes it out.
            self.registry.locked(|tree| unsafe {
                tree.cursor_mut_from_ptr(Arc::as_ptr(&self.entry)).remove()
            });
        }
    }
}

impl std::fmt::Debug for Registration {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Registration").field("pages", &self.entry.pages).finish_non_exhaustive()
    }
}

impl Entry {
    fn lose(&self, pages: &Range<usize>) {
        for (word, bits) in self.bits(pages) {
            word.fetch_or(bits, Relaxed);
        }
        self.suspect.store(true, Relaxed);
    }

    #[cold]
    fn any_lost(&self, addresses: Range<usize>) -> bool {
        fence(SeqCst);
        self.bits(&pages_of(&addresses)).any(|(word, bits)| word.load(Relaxed) & bits != 0)
    }

    /// The words of `lost`, and the bits in each, that stand for `pages`.
    fn bits(&self, pages: &Range<usize>) -> impl Iterator<Item = (&AtomicU64, u64)> {
        let index = |page: usize| page.clamp(self.pages.start, self.pages.end) - self.pages.start;
        let (start, end) = (index(pages.start), index(pages.end));
        (start / 64..end.div_ceil(64)).map(move |word| {
            let from =
                |bit: usize| u64::MAX.unbounded_shl(bit.saturating_sub(word * 64).min(64) as u32);
            (&self.lost[word], from(start) & !from(end))
        })
    }
}

impl Registry {
    fn existing() -> Option<&'static Self> {
        // SAFETY: a registry is never freed.
        unsafe { root().load(Acquire).as_ref() }
    }

    fn get() -> &'static Self {
        loop {
            if let Some(registry) = Self::existing() {
                return registry;
            }
            let fresh = Box::into_raw(Box::new(Self(Mutex::new(RBTree::new(ByPlace::new())))));
            if root().compare_exchange(null_mut(), fresh, AcqRel, Acquire).is_err() {
                // SAFETY: no other thread has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }

    /// Signals are blocked meanwhile, because a handler that unmaps memory would wait for this lock.
    fn locked<T>(&self, work: impl FnOnce(&mut RBTree<ByPlace>) -> T) -> T {
        sys::without_signals(|| work(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner)))
    }
}
