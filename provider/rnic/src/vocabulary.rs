//! The types that the API takes from the crates below. Their examples are here, since they use a device.

///
/// ```
/// # use rfx_rnic::*;
/// let (device, _peer) = Device::pair()?;
/// let domain = device.protection_domain();
/// let inbox = domain.allocate(4096, Access::LOCAL_WRITE | Access::REMOTE_WRITE)?;
/// # Ok::<(), Error>(())
/// ```
pub use rfx_transport::Access;
///
/// ```
/// # use rfx_rnic::*;
/// fn hold_acks_until_told(qp: &QueuePair) -> Result<(), Error> {
///     qp.set_commit_mode(CommitMode::Explicit)
/// }
/// ```
pub use rfx_transport::CommitMode;
///
/// ```
/// # use rfx_rnic::*;
/// fn allow_large_groups(qp: &QueuePair) -> Result<(), Error> {
///     qp.change_commit_settings(|settings: &mut CommitSettings| settings.window = 4096)
/// }
/// ```
pub use rfx_transport::CommitSettings;
///
/// ```
/// # use rfx_rnic::*;
/// fn turn_ecn_off(qp: &QueuePair) -> Result<(), Error> {
///     qp.change_congestion_settings(|settings: &mut CongestionSettings| settings.ecn = false)
/// }
/// ```
pub use rfx_transport::CongestionSettings;
///
/// ```
/// # use rfx_rnic::*;
/// let mut config = Config::default();
/// config.digest = DigestMode::Required;
/// ```
pub use rfx_transport::DigestMode;
///
/// ```
/// # use rfx_rnic::*;
/// fn is_checked_end_to_end(qp: &QueuePair) -> bool {
///     qp.digest_state() == DigestState::EndToEnd
/// }
/// ```
pub use rfx_transport::DigestState;
///
/// ```
/// # use rfx_rnic::*;
/// fn watch(qp: &QueuePair) {
///     qp.on_event(|event| {
///         if let Event::HoldExpired { seen, .. } = event {
///             eprintln!("a verdict came too late; its message was polled: {seen}");
///         }
///     });
/// }
/// ```
pub use rfx_transport::Event;
///
/// ```
/// # use rfx_rnic::*;
/// fn used_up_a_receive(completion: &Completion) -> bool {
///     matches!(completion.kind, Kind::Receive | Kind::ReceiveWrite)
/// }
/// ```
pub use rfx_transport::Kind;
///
/// ```
/// # use rfx_rnic::*;
/// assert_eq!(Reason::from_code(7), Some(Reason::Rejected(7)));
/// assert_eq!(Reason::Rejected(7).to_string(), "the receiver rejected it with reason 7");
/// ```
pub use rfx_transport::Reason;
///
/// ```
/// # use rfx_rnic::*;
/// let (device, _peer) = Device::pair()?;
/// let domain = device.protection_domain();
/// let table = domain.allocate(4096, Access::REMOTE_READ)?;
/// let Remote { addr, key } = table.remote(64); // tell the peer these two
/// # Ok::<(), Error>(())
/// ```
pub use rfx_transport::Remote;
///
/// ```
/// # use rfx_rnic::*;
/// fn print_replies(qp: &QueuePair) {
///     while let Some(reply) = qp.take_reply() {
///         println!("{reply:?}");
///     }
/// }
/// ```
pub use rfx_transport::Reply;
///
/// ```
/// # use rfx_rnic::*;
/// fn report(qp: &QueuePair) {
///     while let Some(times) = qp.take_stage_times() {
///         println!("{}: placed at {:?}, decided at {:?}", times.id, times.placed, times.decided);
///     }
/// }
/// ```
pub use rfx_transport::StageTimes;
///
/// ```
/// # use rfx_rnic::*;
/// fn has_failed(qp: &QueuePair) -> bool {
///     qp.state() == State::Error
/// }
/// ```
pub use rfx_transport::State;
///
/// ```
/// # use rfx_rnic::*;
/// /// `None` if the outcome is unknown.
/// fn was_committed(status: Status) -> Option<bool> {
///     match status {
///         Status::Success => Some(true),
///         Status::RemoteOperation => Some(false),
///         _ => None,
///     }
/// }
/// ```
pub use rfx_transport::Status;
///
/// ```
/// # use rfx_rnic::*;
/// fn came_too_late(arrival: Arrival) -> bool {
///     matches!(arrival.commit(), Err(Error::Verdict(VerdictError::Void)))
/// }
/// ```
pub use rfx_transport::VerdictError;
///
/// ```
/// # use rfx_rnic::*;
/// fn why_unhooked(error: &Error) -> Option<&HookError> {
///     if let Error::Unhooked(why) = error { Some(why) } else { None }
/// }
/// ```
pub use rfx_usermem::HookError;
///
/// ```
/// # use rfx_rnic::*;
/// let mut config = Config::default();
/// config.extensions = Features::empty(); // only standard packets
/// ```
pub use rfx_wire::Features;
///
/// ```
/// # use rfx_rnic::*;
/// assert_eq!(Mtu::B1024.bytes(), 1024);
/// ```
pub use rfx_wire::Mtu;
