//! Errors keep their sources.

use std::error::Error as _;
use std::io;

use rfx_rnic::{Device, Error};

#[test]
fn a_port_that_is_taken_has_the_io_error_that_a_kernel_would_give() {
    let (device, _peer) = Device::pair().unwrap();
    let [_first, second] = [(); 2].map(|()| device.listen(([0, 0, 0, 0], 7471), 1));
    let error = second.unwrap_err();
    let source = error.source().and_then(|source| source.downcast_ref::<io::Error>());
    assert_eq!(source.map(io::Error::kind), Some(io::ErrorKind::AddrInUse), "{error:?}");
}

#[test]
fn the_links_error_is_the_source_where_no_call_failed() {
    let error = rfx_rnic::Port::find(Some("nonesuch")).unwrap_err();
    let source = error.source().and_then(|source| source.downcast_ref());
    assert!(matches!(source, Some(rfx_link::Error::NoSuchInterface { .. })), "{error:?}");
    assert!(matches!(error, Error::System { errno: libc::ENODEV, .. }));
}
