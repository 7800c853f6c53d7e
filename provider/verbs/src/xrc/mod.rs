//! XRC domains, which contexts and processes on one interface share by naming the same file.

mod remote;

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::fs::File;
use std::mem::ManuallyDrop;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::{Arc, Weak};

use rfx_link::sync::Mutex;
use rfx_link::{PerProcess, Private};
use rfx_rnic::{Switchboard, XrcDomain, XrcName};

pub use self::remote::RemoteTarget;
use crate::abi::verbs::*;
use crate::boundary::{EBUSY, EINVAL, Errno, Result, ensure, pointer, status};
use crate::context::Context;
use crate::device::Lease;
use crate::events::EventSource;
use crate::objects::Object;
use crate::qp::Pair;

/// Whatever uses this opening of the domain holds a clone, so the count tells whether it is busy.
pub type Xrcd = Object<ibv_xrcd, Arc<Opening>>;

pub struct Opening(ManuallyDrop<Arc<Shared>>);

impl Drop for Opening {
    fn drop(&mut self) {
        // Another thread must not join the domain again before this process has left it.
        let _named = NAMED.get().lock();
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

/// This process's part of a domain.
struct Shared {
    /// Serves the handles that other processes have for our targets, from the first target on.
    switchboard: Mutex<Option<Switchboard>>,
    targets: Arc<Targets>,
    domain: XrcDomain,
    /// The open file keeps the inode's number, and so the name, from passing to another file.
    name: Option<(XrcName, Private<File>)>,
}

/// The receiving queue pairs, for `ibv_open_qp`.
#[derive(Default)]
struct Targets(Mutex<BTreeMap<u32, Weak<Pair>>>);

impl Targets {
    fn find(&self, qpn: u32) -> Option<Arc<Pair>> {
        self.0.lock().get(&qpn)?.upgrade()
    }
}

/// By the number of their RDMA device, and their file's device and inode.
type Named = BTreeMap<(usize, u64, u64), Weak<Shared>>;
static NAMED: PerProcess<Mutex<Named>> = PerProcess::new();

impl Shared {
    fn new(domain: XrcDomain, name: Option<(XrcName, Private<File>)>) -> Arc<Self> {
        Arc::new(Self { switchboard: Mutex::default(), targets: Arc::default(), domain, name })
    }

    /// The errors are those of the kernel.
    fn open(device: &Lease, fd: c_int, flags: c_int) -> Result<Arc<Self>> {
        if fd == -1 {
            ensure(flags & libc::O_CREAT != 0, EINVAL)?;
            return Ok(Self::new(device.xrc_domain(), None));
        }
        // Closing a plain duplicate would release the program's locks on the file.
        let path = format!("/proc/thread-self/fd/{fd}");
        let file =
            Private::open(|| File::options().read(true).custom_flags(libc::O_PATH).open(path));
        let file = file.or(Err(Errno(libc::EBADF)))?;
        let key = file.metadata().map(|status| (device.number, status.dev(), status.ino()))?;

        let mut named = NAMED.get().lock();
        named.retain(|_, shared| shared.strong_count() > 0);
        if let Some(shared) = named.get(&key).and_then(Weak::upgrade) {
            return ensure(flags & libc::O_EXCL == 0, EINVAL).map(|()| shared);
        }
        let (name, _claim) = device.xrc_name(&format!("{:x}-{:x}", key.1, key.2))?;
        match name.is_in_use() {
            true => ensure(flags & libc::O_EXCL == 0, EINVAL)?,
            false => ensure(flags & libc::O_CREAT != 0, Errno(libc::EAGAIN))?,
        }
        let shared = Self::new(device.join_xrc_domain(&name)?, Some((name, file)));
        named.insert(key, Arc::downgrade(&shared));
        Ok(shared)
    }
}

impl Opening {
    pub fn domain(&self) -> &XrcDomain {
        &self.0.domain
    }

    /// Creates a receiving queue pair, which lives until its last handle is destroyed, or until this
    /// process closes the domain.
    pub fn create_target(&self) -> Result<Arc<Pair>> {
        let Shared { switchboard, targets, domain, name } = &**self.0;
        let pair = Pair::new(domain.queue_pair()?);
        if let (Some((name, _)), switchboard @ None) = (name, &mut *switchboard.lock()) {
            *switchboard = Some(remote::offer(name, pair.qpn(), targets.clone())?);
        }
        let mut targets = targets.0.lock();
        targets.retain(|_, target| target.strong_count() > 0);
        targets.insert(pair.qpn(), Arc::downgrade(&pair));
        Ok(pair)
    }

    /// For a target of another process, the queue pair is an idle one that refuses all posts.
    pub fn open_target(
        &self,
        qpn: u32,
        events: &Arc<EventSource>,
    ) -> Result<(Arc<Pair>, Option<RemoteTarget>)> {
        if let Some(pair) = self.0.targets.find(qpn) {
            return Ok((pair, None));
        }
        let (name, _) = self.0.name.as_ref().ok_or(EINVAL)?;
        let idle = Pair::new(self.domain().queue_pair()?);
        Ok((idle, Some(RemoteTarget::open(name, qpn, events)?)))
    }
}

pub unsafe extern "C" fn open_xrcd(
    context: *mut ibv_context,
    attr: *mut ibv_xrcd_init_attr,
) -> *mut ibv_xrcd {
    // SAFETY: the context is ours, and the attributes are readable.
    let (Context { device, xrcds, .. }, attr) = unsafe { (Context::of(context), *attr) };
    pointer(|| {
        ensure(attr.comp_mask == IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, EINVAL)?;
        let opening =
            Opening(ManuallyDrop::new(Shared::open(device.open()?, attr.fd, attr.oflags)?));
        xrcds.insert(|_| Ok((ibv_xrcd { context }, opening.into())))
    })
}

pub unsafe extern "C" fn close_xrcd(xrcd: *mut ibv_xrcd) -> c_int {
    // SAFETY: the domain is ours, and is not touched once removed.
    status(|| unsafe {
        Xrcd::destroy(xrcd, |context| {
            ensure(Arc::strong_count(Xrcd::at(xrcd)) == 1, EBUSY)?;
            context.xrcds.remove(xrcd);
            Ok(())
        })
    })
}
