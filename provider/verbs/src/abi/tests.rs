//! Has the C compiler check every mirrored layout against the installed headers.

use std::io::Write;
use std::mem::offset_of;
use std::process::{Command, Stdio};

use rfx_rnic::Status;

use super::{codes, extended, kernel, rdma_cm, rfxdv, verbs};

/// Newer releases append to these, and we touch only the members that we know.
const GROWING: [&str; 3] = ["ibv_device_attr_ex", "ibv_port_attr", "ibv_qp_ex"];

pub(super) fn size_claim(name: &str, size: usize) -> String {
    let relation = if GROWING.contains(&name) { ">=" } else { "==" };
    format!("sizeof(struct {name}) {relation} {size}")
}

pub(super) fn member_claim(name: &str, member: &str, offset: usize, size: usize) -> Option<String> {
    (!member.starts_with('_')).then(|| {
        let c_size = format!("sizeof(((struct {name} *)0)->{member})");
        format!("offsetof(struct {name}, {member}) == {offset} && {c_size} == {size}")
    })
}

fn union_claims() -> Vec<String> {
    macro_rules! offsets {
        ($($($path:ident).+),*) => {
            [$((stringify!($($path).+), offset_of!(verbs::ibv_send_wr, $($path).+))),*]
        };
    }
    let offsets = offsets!(
        wr.rdma.remote_addr,
        wr.rdma.rkey,
        wr.atomic.remote_addr,
        wr.atomic.compare_add,
        wr.atomic.swap,
        wr.atomic.rkey,
        wr.ud.ah,
        wr.ud.remote_qpn,
        wr.ud.remote_qkey,
        qp_type.xrc.remote_srqn,
        bind_mw.mw,
        bind_mw.rkey,
        bind_mw.bind_info
    );
    offsets.map(|(path, offset)| format!("offsetof(struct ibv_send_wr, {path}) == {offset}")).into()
}

fn compiles(claims: &[String]) -> Result<(), String> {
    let mut source = "#include <infiniband/rfxdv.h>\n#include <rdma/ib_user_verbs.h>\n".to_owned();
    source += "#include <netinet/in.h>\n#include <rdma/rdma_user_cm.h>\n";
    source.extend(claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")));
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-I", concat!(env!("CARGO_MANIFEST_DIR"), "/include"), "-xc", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("cannot run cc");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    output.status.success().then_some(()).ok_or(String::from_utf8_lossy(&output.stderr).into())
}

#[test]
fn layouts_match_the_installed_headers() {
    let claims = [
        verbs::claims(),
        codes::claims(),
        extended::claims(),
        kernel::claims(),
        rfxdv::claims(),
        union_claims(),
    ]
    .concat();
    compiles(&claims).unwrap_or_else(|errors| panic!("{errors}"));
}

#[test]
fn the_cm_layouts_match_the_installed_headers() {
    compiles(&rdma_cm::claims()).unwrap_or_else(|errors| panic!("{errors}"));
}

#[test]
fn each_status_has_the_value_of_its_namesake() {
    let claims = [
        (Status::Success, "SUCCESS"),
        (Status::LocalLength, "LOC_LEN_ERR"),
        (Status::LocalOperation, "LOC_QP_OP_ERR"),
        (Status::LocalProtection, "LOC_PROT_ERR"),
        (Status::Flushed, "WR_FLUSH_ERR"),
        (Status::Bind, "MW_BIND_ERR"),
        (Status::BadResponse, "BAD_RESP_ERR"),
        (Status::RemoteInvalidRequest, "REM_INV_REQ_ERR"),
        (Status::RemoteAccess, "REM_ACCESS_ERR"),
        (Status::RemoteOperation, "REM_OP_ERR"),
        (Status::RetryExceeded, "RETRY_EXC_ERR"),
        (Status::RnrRetryExceeded, "RNR_RETRY_EXC_ERR"),
    ]
    .map(|(status, name)| format!("IBV_WC_{name} == {}", status as u32));
    compiles(&claims).unwrap_or_else(|errors| panic!("{errors}"));
}

#[test]
fn a_wrong_layout_is_noticed() {
    let errors = compiles(&[member_claim("ibv_sge", "lkey", 8, 4).unwrap()]).unwrap_err();
    assert!(errors.contains("offsetof(struct ibv_sge, lkey) == 8"), "{errors}");
}
