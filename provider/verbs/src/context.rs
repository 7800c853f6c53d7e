//! Opening and closing a context.
//!
//! A forked child can go on using a context, as librdmacm does with the one that it keeps. The child
//! gets a [`Context`] of its own behind it on first use, and leaves the parent's as it is.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::mem::offset_of;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use rfx_link::sync::Mutex;
use rfx_link::{PerProcess, Private};

use crate::abi::driver::{VERBS_CONTEXT_ROOM, verbs_context};
use crate::abi::verbs::{ibv_context, ibv_device};
use crate::address::Ah;
use crate::attach::{self, Library};
use crate::boundary::{ENOENT, EOPNOTSUPP, Errno, Result, ensure, guard, pointer, warn};
use crate::context_files::{self, ContextFiles};
use crate::cq::Cq;
use crate::domain::{PdObject, Successors, Td};
use crate::events::EventQueue;
use crate::memory::Mr;
use crate::memory::device::Dm;
use crate::memory::window::Mw;
use crate::objects::Objects;
use crate::on_demand::OnDemand;
use crate::qp::Qp;
use crate::srq::Srq;
use crate::xrc::Xrcd;
use crate::{driver, dv, files};

/// Fields drop in order, each before what it uses.
pub struct Context {
    pub transfers: Objects<dv::transfer::Transfer>,
    pub guards: Objects<dv::staging::Guard>,
    pub qps: Objects<Qp>,
    pub srqs: Objects<Srq>,
    pub ahs: Objects<Ah>,
    pub xrcds: Objects<Xrcd>,
    pub mws: Objects<Mw>,
    pub mrs: Objects<Mr>,
    pub dms: Objects<Dm>,
    pub cqs: Objects<Cq>,
    pub pds: Objects<PdObject>,
    pub successors: Successors,
    pub tds: Objects<Td>,
    pub events: Arc<EventQueue>,
    pub device: OnDemand,
    /// The libibverbs that it belongs to. A process may have several.
    pub library: &'static Library,
    _files: ContextFiles,
    /// The start of the C allocation.
    extended: *mut verbs_context,
}

/// `ibv_context` ends libibverbs' part of the allocation, and ours follows.
#[repr(C)]
pub struct Layout {
    public: ibv_context,
    /// Another copy of librfx, of any release, finds it at this offset.
    pub calls: *const dv::Table,
    state: AtomicPtr<Context>,
}

/// Held while a context is renewed, or taken off the list of those that may be.
static RENEWAL: PerProcess<Mutex<()>> = PerProcess::new();

impl Context {
    /// It is the parent's only if a child could not get its own. Then it makes nothing.
    ///
    /// # Safety
    ///
    /// `context` is ours, and outlives the result.
    pub unsafe fn of<'a>(context: *mut ibv_context) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe {
            if (*state_of(context)).device.is_inherited() {
                let _ = guard(|| {
                    let _turn = RENEWAL.get().lock();
                    renew(context)
                });
            }
            &*state_of(context)
        }
    }

    /// Gives `layout` a new state, and its descriptors.
    ///
    /// # Safety
    ///
    /// `layout` lies within `extended`, and no other thread is changing it.
    unsafe fn install(
        (extended, layout): (*mut verbs_context, *mut Layout),
        device: OnDemand,
        events: Arc<EventQueue>,
        [cmd_fd, async_fd]: [Private<OwnedFd>; 2],
    ) {
        let state = Box::into_raw(Box::new(Self {
            transfers: Objects::default(),
            guards: Objects::default(),
            qps: Objects::default(),
            srqs: Objects::default(),
            ahs: Objects::default(),
            xrcds: Objects::default(),
            mws: Objects::default(),
            mrs: Objects::default(),
            dms: Objects::default(),
            cqs: Objects::default(),
            pds: Objects::default(),
            successors: Successors::default(),
            tds: Objects::default(),
            events,
            device,
            // SAFETY: a context keeps its device alive.
            library: unsafe { attach::library_of((*layout).public.device) },
            // SAFETY: the caller's promise, and the context is freed after its state.
            _files: unsafe { ContextFiles::install(layout.cast(), cmd_fd, async_fd) },
            extended,
        }));
        // SAFETY: the caller's promise.
        unsafe { (*layout).state.store(state, Release) };
    }
}

/// # Safety
///
/// `context` is ours.
unsafe fn state_of(context: *mut ibv_context) -> *mut Context {
    // SAFETY: the caller's promise.
    unsafe { (*context.cast::<Layout>()).state.load(Acquire) }
}

/// Gives the context a state of this process's, unless it has one. The device opens when it is needed.
///
/// # Safety
///
/// `context` is ours, and [`RENEWAL`] is held.
#[cold]
unsafe fn renew(context: *mut ibv_context) -> Result<()> {
    // SAFETY: the caller's promise.
    let Context { device, extended, .. } = unsafe { &*state_of(context) };
    if device.is_inherited() {
        let cmd_fd = Private::open(|| File::open("/dev/null").map(OwnedFd::from))?;
        let (events, async_fd) = EventQueue::asynchronous()?;
        let device = OnDemand::closed(device.number, events.clone());
        // SAFETY: the caller's promise.
        unsafe {
            Context::install((*extended, context.cast()), device, events, [cmd_fd, async_fd])
        };
    }
    Ok(())
}

/// Renews every inherited context. librdmacm hands its own out with no call that we would see, and
/// a program may then go straight to `async_fd`.
pub fn renew_all() -> Result<()> {
    let _turn = RENEWAL.get().lock();
    // SAFETY: a context is taken off the list before it is freed, and not during our turn.
    context_files::listed().into_iter().try_for_each(|context| unsafe { renew(context) })
}

pub unsafe extern "C" fn alloc_context(
    device: *mut ibv_device,
    cmd_fd: c_int,
    _private_data: *mut c_void,
) -> *mut verbs_context {
    pointer(|| {
        // SAFETY: libibverbs hands the descriptor over, whether or not we succeed.
        let cmd_fd = Private::new(unsafe { OwnedFd::from_raw_fd(cmd_fd) });
        // SAFETY: libibverbs has named the device.
        let number = files::number_of_uverbs(unsafe { &(*device).dev_name }).ok_or(ENOENT)?;
        let (events, async_fd) = EventQueue::asynchronous()?;
        let on_demand = OnDemand::new(number, events.clone())?;
        // SAFETY: libibverbs is opening this device.
        let (extended, layout) = unsafe { allocate(device, cmd_fd.as_raw_fd()) }?;
        // SAFETY: the allocation has room for a `Layout`, and is not shared yet.
        unsafe {
            (*layout).public.num_comp_vectors = 1;
            (&raw mut (*layout).calls).write(&dv::TABLE);
            Context::install((extended, layout), on_demand, events, [cmd_fd, async_fd]);
        }
        Ok(extended)
    })
}

/// Has libibverbs make its part of a context, with our operations.
/// On failure it closes `cmd_fd`, which like any `close` of a private descriptor does nothing.
///
/// # Safety
///
/// `device` is live.
unsafe fn allocate(
    device: *mut ibv_device,
    cmd_fd: c_int,
) -> Result<(*mut verbs_context, *mut Layout)> {
    const UNKNOWN_DRIVER: u32 = 0;
    // SAFETY: the caller's promise.
    let library = unsafe { attach::library_of(device) };
    let size = VERBS_CONTEXT_ROOM + size_of::<Layout>();
    // SAFETY: the size suffices for any supported release.
    let extended = unsafe { (library.alloc_context)(device, cmd_fd, size, 0, UNKNOWN_DRIVER) };
    ensure(!extended.is_null(), Errno::last())?;

    // `ibv_context` starts with the only pointer to the device.
    const { assert!(offset_of!(Layout, public.device) == 0) };
    let words = 0..VERBS_CONTEXT_ROOM / size_of::<usize>();
    // SAFETY: the table is longer than libibverbs reads, and every access is within `size`.
    let layout = unsafe {
        (library.set_ops)(extended, library.layout.table(driver::operation).as_ptr());
        let mut words = words.map(|index| extended.cast::<*mut ibv_device>().add(index));
        let public = words.find(|word| word.read() == device).map(<*mut _>::cast::<ibv_context>);
        public.filter(|&public| driver::landed(&(*public).ops))
    };
    let Some(layout) = layout else {
        warn(format_args!(
            "this libibverbs has private ABI {} but not its layout; use a release of rdma-core, \
             or a newer rfx",
            library.layout.abi
        ));
        // SAFETY: nobody else has seen it.
        unsafe { release(extended, library) };
        return Err(EOPNOTSUPP);
    };
    Ok((extended, layout.cast()))
}

/// # Safety
///
/// `extended` is from `allocate`, and nothing uses it again.
unsafe fn release(extended: *mut verbs_context, library: &Library) {
    // SAFETY: the caller's promise. libibverbs got the memory from `calloc`.
    unsafe {
        (library.uninit_context)(extended);
        libc::free(extended.cast());
    }
}

pub unsafe extern "C" fn free_context(context: *mut ibv_context) {
    // SAFETY: the context is ours, and the program gives it up.
    let _ = guard(|| unsafe {
        {
            let _turn = RENEWAL.get().lock();
            context_files::unlist(context);
        }
        let state = state_of(context);
        if !(*state).device.is_inherited() {
            let Context { extended, library, .. } = *state;
            drop(Box::from_raw(state));
            release(extended, library);
        }
        Ok(())
    });
}

/// The program has read an asynchronous event.
pub unsafe extern "C" fn async_event(context: *mut ibv_context, _event: *mut c_void) {
    // SAFETY: the context is ours.
    unsafe { Context::of(context) }.events.refill();
}
