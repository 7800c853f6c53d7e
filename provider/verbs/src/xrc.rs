//! XRC domains, which the contexts of one device share by naming the same file.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::fs::File;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::sync::{Arc, Weak};

use rfx_link::sync::Mutex;
use rfx_link::{PerProcess, Private};
use rfx_rnic::{Device, XrcDomain};

use crate::abi::verbs::*;
use crate::boundary::{EBUSY, EINVAL, Errno, Result, ensure, pointer, status};
use crate::context::Context;
use crate::device::Lease;
use crate::objects::Object;
use crate::qp::Pair;

/// Whatever uses this opening of the domain holds a clone, so the count tells whether it is busy.
pub type Xrcd = Object<ibv_xrcd, Arc<Opening>>;

pub struct Opening(Arc<Shared>);

struct Shared {
    domain: XrcDomain,
    /// The receiving queue pairs, for `ibv_open_qp`.
    targets: Mutex<BTreeMap<u32, Weak<Pair>>>,
    /// Keeps the inode's number from passing to another file.
    _file: Option<Private<File>>,
}

/// By the number of their RDMA device, and their file's device and inode.
type Named = BTreeMap<(usize, u64, u64), Weak<Shared>>;
static NAMED: PerProcess<Mutex<Named>> = PerProcess::new();

impl Shared {
    fn new(device: &Device, file: Option<Private<File>>) -> Arc<Self> {
        Arc::new(Self { domain: device.xrc_domain(), targets: Mutex::default(), _file: file })
    }

    /// The errors are those of the kernel.
    fn open(device: &Lease, fd: c_int, flags: c_int) -> Result<Arc<Self>> {
        if fd == -1 {
            ensure(flags & libc::O_CREAT != 0, EINVAL)?;
            return Ok(Self::new(device, None));
        }
        // Closing a plain duplicate would release the program's locks on the file.
        let path = format!("/proc/thread-self/fd/{fd}");
        let file =
            Private::open(|| File::options().read(true).custom_flags(libc::O_PATH).open(path));
        let file = file.or(Err(Errno(libc::EBADF)))?;
        let name = file.metadata().map(|status| (device.number, status.dev(), status.ino()))?;

        let mut named = NAMED.get().lock();
        named.retain(|_, shared| shared.strong_count() > 0);
        if let Some(shared) = named.get(&name).and_then(Weak::upgrade) {
            return ensure(flags & libc::O_EXCL == 0, EINVAL).map(|()| shared);
        }
        ensure(flags & libc::O_CREAT != 0, Errno(libc::EAGAIN))?;
        let shared = Self::new(device, Some(file));
        named.insert(name, Arc::downgrade(&shared));
        Ok(shared)
    }
}

impl Opening {
    pub fn domain(&self) -> &XrcDomain {
        &self.0.domain
    }

    /// Creates a receiving queue pair, which lives until its last handle is destroyed.
    pub fn create_target(&self) -> Result<Arc<Pair>> {
        let pair = Pair::new(self.domain().queue_pair()?);
        let mut targets = self.0.targets.lock();
        targets.retain(|_, target| target.strong_count() > 0);
        targets.insert(pair.qpn(), Arc::downgrade(&pair));
        Ok(pair)
    }

    pub fn target(&self, qpn: u32) -> Result<Arc<Pair>> {
        self.0.targets.lock().get(&qpn).and_then(Weak::upgrade).ok_or(EINVAL)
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
        let opening = Opening(Shared::open(device.open()?, attr.fd, attr.oflags)?);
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
