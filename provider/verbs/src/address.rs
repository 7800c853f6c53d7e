//! Addresses, and the handles by which datagrams name them.

use std::ffi::c_int;
use std::sync::Arc;

use rfx_rnic::{Address, AddressHandle, ProtectionDomain};

use crate::abi::verbs::*;
use crate::boundary::{EINVAL, Result, ensure, pointer, status, warn};
use crate::context::Context;
use crate::domain::Pd;
use crate::objects::Object;
use crate::objects::quota::{self, Share};

pub type Ah = Object<ibv_ah, AhState>;

pub struct AhState {
    pub handle: AddressHandle,
    _in_use: Arc<ProtectionDomain>,
    _share: Share,
}

pub unsafe extern "C" fn create_ah(pd: *mut ibv_pd, attr: *mut ibv_ah_attr) -> *mut ibv_ah {
    // SAFETY: the domain is ours, and the attributes are readable.
    let (context, domain, attr) =
        unsafe { (Context::of((*pd).context), &Pd::at(pd).domain, &*attr) };
    pointer(|| {
        ensure(attr.port_num == 1, EINVAL)?;
        let _share = quota::AHS.take(context.device.open()?)?;
        let explain = |error: &_| warn(format_args!("cannot create an address handle: {error}"));
        let handle = domain.address_handle(&from_c(attr)?).inspect_err(explain)?;
        let state = AhState { handle, _in_use: Arc::clone(domain), _share };
        context.ahs.insert(|_| Ok((ibv_ah::default(), state)))
    })
}

pub unsafe extern "C" fn destroy_ah(ah: *mut ibv_ah) -> c_int {
    // SAFETY: the handle is ours, and the program gives it up.
    status(|| unsafe {
        Ah::destroy(ah, |context| {
            context.ahs.remove(ah);
            Ok(())
        })
    })
}

pub fn from_c(attr: &ibv_ah_attr) -> Result<Address> {
    if attr.is_global == 0 {
        warn(
            "RoCE finds a peer by GID, but this program gave only a LID; tell it a GID index, \
             such as `-g 1` for ibv_rc_pingpong",
        );
        return Err(EINVAL);
    }
    let mut address = Address::new(attr.grh.dgid.0.into(), attr.grh.sgid_index);
    address.traffic_class = attr.grh.traffic_class;
    address.flow_label = attr.grh.flow_label;
    address.hop_limit = attr.grh.hop_limit;
    address.service_level = attr.sl;
    Ok(address)
}

pub fn to_c(address: Address) -> ibv_ah_attr {
    let grh = ibv_global_route {
        dgid: ibv_gid(address.gid.octets()),
        flow_label: address.flow_label,
        sgid_index: address.source_gid_index,
        hop_limit: address.hop_limit,
        traffic_class: address.traffic_class,
    };
    ibv_ah_attr { grh, sl: address.service_level, is_global: 1, port_num: 1, ..Default::default() }
}
