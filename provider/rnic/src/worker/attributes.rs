//! A queue pair's type and attributes, and which of them each change of state takes.

use rfx_transport::{Access, Params, State};
use rfx_wire::{Mtu, Psn, Qpn, RnrTimer, Service};

use crate::error::{Error, at_most};
use crate::limits::{MAX_INIT_RD_ATOMIC, MAX_RD_ATOMIC};
use crate::network::Address;
use crate::port::Port;

/// Which service a queue pair gives.
///
/// ```
/// # use rfx_rnic::*;
/// let (device, _peer) = Device::pair()?;
/// let domain = device.protection_domain();
/// let cq = device.completion_queue(16)?;
/// let mut options = QpOptions::new(&cq, &cq);
/// options.kind = QpType::Ud;
/// domain.queue_pair(&options)?.activate(0x1234)?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum QpType {
    /// Reliable and connected. Only this type can hold its ACKs.
    #[default]
    Rc,
    /// Connected, but unreliable: success means only "sent".
    Uc,
    /// Unreliable datagrams, to any destination.
    Ud,
    /// The sending end of a reliable connection to many shared receive queues.
    XrcSend,
    /// Its receiving end, from [`XrcDomain::queue_pair`](crate::XrcDomain::queue_pair).
    XrcReceive,
}

impl QpType {
    pub(crate) fn service(self) -> Service {
        match self {
            Self::Rc => Service::Rc,
            Self::Uc => Service::Uc,
            Self::Ud => Service::Ud,
            Self::XrcSend | Self::XrcReceive => Service::Xrc,
        }
    }
}

macro_rules! attributes {
    ($($(#[$doc:meta])* $name:ident: $type:ty = $flag:ident,)*) => {
        /// What [`QueuePair::modify`](crate::QueuePair::modify) changes: `ibv_qp_attr`, with
        /// `None` for what its mask leaves out.
        ///
        /// ```
        /// # use rfx_rnic::*;
        /// fn flush(qp: &QueuePair) -> Result<(), Error> {
        ///     let mut changes = Attributes::default();
        ///     changes.state = Some(State::Error);
        ///     qp.modify(&changes)
        /// }
        /// ```
        #[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Attributes {
            $($(#[$doc])* pub $name: Option<$type>,)*
        }

        #[allow(non_camel_case_types, clippy::upper_case_acronyms)]
        enum Bit {
            $($flag,)*
        }

        $(const $flag: u32 = 1 << Bit::$flag as u32;)*

        impl Attributes {
            fn mask(&self) -> u32 {
                $(self.$name.map_or(0, |_| $flag))|*
            }

            /// Takes over what `changes` sets.
            pub(crate) fn merge(&mut self, changes: &Self) {
                $(self.$name = changes.$name.or(self.$name);)*
            }
        }

        fn names(mask: u32) -> String {
            let all = [$(($flag, stringify!($name)),)*].into_iter();
            let set: Vec<_> = all.filter(|(flag, _)| mask & flag != 0).map(|(_, name)| name).collect();
            set.join(", ")
        }
    };
}

attributes! {
    /// The state to move to.
    state: State = STATE,
    /// The state that the caller takes it to be in.
    current_state: State = CURRENT_STATE,
    /// Whether a drain ends with [`Event::Drained`](crate::Event::Drained).
    report_drained: bool = REPORT_DRAINED,
    /// Which remote operations the queue pair accepts.
    access: Access = ACCESS,
    /// Always 0: there is only the default partition.
    pkey_index: u16 = PKEY_INDEX,
    /// Always 1.
    port: u8 = PORT,
    /// What a datagram must carry for a UD queue pair to receive it.
    qkey: u32 = QKEY,
    /// Where the peer is.
    address: Address = ADDRESS,
    /// The most payload in a packet. Both sides must agree.
    path_mtu: Mtu = PATH_MTU,
    /// The peer's queue pair number.
    dest_qpn: u32 = DEST_QPN,
    /// The PSN of the peer's first request.
    rq_psn: u32 = RQ_PSN,
    /// The PSN of our first request.
    sq_psn: u32 = SQ_PSN,
    /// How many READs and atomics we may have in flight.
    max_rd_atomic: u8 = MAX_RD,
    /// How many READs and atomics the peer may have in flight.
    max_dest_rd_atomic: u8 = MAX_DEST_RD,
    /// The five-bit code for how long the peer waits when no receive is posted.
    min_rnr_timer: u8 = MIN_RNR_TIMER,
    /// The ACK timeout is 4.096 µs × 2^`timeout`, but 16 ms at the least. 0 is none.
    timeout: u8 = TIMEOUT,
    /// How often a packet is sent again without an answer, from 0 to 7.
    retry_cnt: u8 = RETRY_CNT,
    /// How often a message is sent again while no receive is posted. 7 is for ever.
    rnr_retry: u8 = RNR_RETRY,
}

/// The attributes that a change of state needs, and the others that it allows.
fn transition(kind: QpType, from: State, to: State) -> Option<(u32, u32)> {
    use State::{Error, Init, Reset, Rtr, Rts, Sqd};
    const PATH: u32 = ADDRESS | PATH_MTU | DEST_QPN | RQ_PSN;
    const RESPONDING: u32 = MAX_DEST_RD | MIN_RNR_TIMER;
    const RETRYING: u32 = RETRY_CNT | RNR_RETRY | MAX_RD;
    const RELIABLE: u32 = RESPONDING | RETRYING | TIMEOUT;
    // What this type has at all, and what of that it takes but has no use for.
    let (has, unused) = match kind {
        QpType::Rc => (!QKEY, 0),
        QpType::XrcSend => (!QKEY, RESPONDING),
        QpType::XrcReceive => (!QKEY, RETRYING),
        QpType::Uc => (!(QKEY | RELIABLE), 0),
        QpType::Ud => (!(ACCESS | PATH | RELIABLE), 0),
    };
    const GUARDS: u32 = ACCESS | QKEY;
    const INITIAL: u32 = GUARDS | PKEY_INDEX | PORT;
    const LIVE: u32 = GUARDS | CURRENT_STATE | MIN_RNR_TIMER;
    let (needed, allowed) = match (from, to) {
        (_, Reset) | (Init | Rtr | Rts | Sqd | Error, Error) => (0, 0),
        (Reset, Init) => (INITIAL, 0),
        (Init, Init) => (0, INITIAL),
        (Init, Rtr) => (PATH | RESPONDING, GUARDS | PKEY_INDEX),
        (Rtr, Rts) => (RETRYING | TIMEOUT | SQ_PSN, LIVE),
        (Rts | Sqd, Rts) => (0, LIVE),
        (Rts, Sqd) => (0, REPORT_DRAINED),
        (Sqd, Sqd) => (0, INITIAL | RELIABLE | ADDRESS),
        _ => return None,
    };
    Some((needed & has & !unused, (needed | allowed) & has))
}

impl Attributes {
    /// Checks these changes to a queue pair in state `from`, and returns its next state.
    pub(crate) fn check(&self, kind: QpType, from: State, port: &Port) -> Result<State, Error> {
        let to = self.state.unwrap_or(from);
        if !matches!(to, State::Reset | State::Error) {
            port.refuse_if_removed()?;
        }
        let refuse = |why: &str| Err(Error::invalid(format!("{from:?} to {to:?} {why}")));
        let Some((needed, allowed)) = transition(kind, from, to) else {
            return refuse("is not a change of state that a queue pair can make");
        };
        let (missing, excess) = (needed & !self.mask(), self.mask() & !(STATE | needed | allowed));
        if missing != 0 {
            return refuse(&format!("needs {}", names(missing)));
        }
        if excess != 0 {
            return refuse(&format!("cannot set {}", names(excess)));
        }
        if self.current_state.is_some_and(|assumed| assumed != from) {
            return refuse("is not the change that current_state assumes");
        }
        self.check_values(port).map(|()| to)
    }

    fn check_values(&self, port: &Port) -> Result<(), Error> {
        for (name, value, limit) in [
            ("max_rd_atomic", self.max_rd_atomic, MAX_INIT_RD_ATOMIC),
            ("max_dest_rd_atomic", self.max_dest_rd_atomic, MAX_RD_ATOMIC),
            ("min_rnr_timer", self.min_rnr_timer, 31),
            ("timeout", self.timeout, 31),
            ("retry_cnt", self.retry_cnt, 7),
            ("rnr_retry", self.rnr_retry, 7),
        ] {
            at_most(name, value.unwrap_or(0), limit)?;
        }
        at_most("dest_qpn", self.dest_qpn.unwrap_or(0), 0xff_ffff)?;
        at_most("pkey_index", self.pkey_index.unwrap_or(0), 0)?;
        if self.address.is_some_and(|address| address.gid.to_canonical().is_multicast()) {
            return Err(Error::invalid("a connection cannot go to a multicast group"));
        }
        if self.port.is_some_and(|number| number != 1) {
            return Err(Error::invalid("the device has only port 1"));
        }
        match self.path_mtu.filter(|&mtu| mtu > port.active_mtu) {
            None => Ok(()),
            Some(mtu) => Err(Error::invalid(format!(
                "a path MTU of {} does not fit {:?}; use {} or raise the interface's MTU to {}",
                mtu.bytes(),
                port.interface,
                port.active_mtu.bytes(),
                mtu.bytes() + 88,
            ))),
        }
    }

    /// Leaves out what a queue pair of this type does not have.
    pub(crate) fn suited_to(mut self, kind: QpType) -> Self {
        if matches!(kind, QpType::Uc | QpType::Ud) {
            (self.max_rd_atomic, self.max_dest_rd_atomic, self.min_rnr_timer) = (None, None, None);
            (self.timeout, self.retry_cnt, self.rnr_retry) = (None, None, None);
        }
        self
    }

    /// The transport's share. What is not set yet is not used yet.
    pub(crate) fn params(&self, port: &Port) -> Params {
        Params {
            dest_qp: Qpn::new(self.dest_qpn.unwrap_or(0)),
            mtu: self.path_mtu.unwrap_or(port.active_mtu),
            access: self.access.unwrap_or_default(),
            rq_psn: Psn::new(self.rq_psn.unwrap_or(0)),
            sq_psn: Psn::new(self.sq_psn.unwrap_or(0)),
            max_rd_atomic: self.max_rd_atomic.unwrap_or(0),
            max_dest_rd_atomic: self.max_dest_rd_atomic.unwrap_or(0),
            min_rnr_timer: RnrTimer::new(self.min_rnr_timer.unwrap_or(0)),
            timeout: self.timeout.unwrap_or(0),
            retry_cnt: self.retry_cnt.unwrap_or(0),
            rnr_retry: self.rnr_retry.unwrap_or(0),
            qkey: self.qkey.unwrap_or(0),
        }
    }
}
