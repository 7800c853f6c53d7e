//! What can be set about a queue pair's rate.

use std::ops::RangeInclusive;

macro_rules! settings {
    ($($(#[$doc:meta])* $name:ident = $default:literal in $range:expr,)*) => {
        /// How a queue pair answers congestion, and how fast it may send at most.
        ///
        /// Rates count whole frames. The `dcqcn_` members are those of DCQCN, the algorithm
        /// that hardware uses.
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct CongestionSettings {
            /// Whether frames are sent ECN-capable, and CNPs lower the rate. On by default.
            pub ecn: bool,
            $($(#[$doc])* pub $name: u32,)*
        }

        impl Default for CongestionSettings {
            fn default() -> Self {
                Self { ecn: true, $($name: $default,)* }
            }
        }

        impl CongestionSettings {
            /// Each numeric member, with its name and range.
            #[doc(hidden)]
            pub fn numbers(&mut self) -> impl Iterator<Item = Number<'_>> {
                [$(Number { name: stringify!($name), range: $range, value: &mut self.$name },)*]
                    .into_iter()
            }

            /// These settings, with whatever differs between `before` and `after` taken from `after`.
            #[doc(hidden)]
            pub fn with_changes(self, before: Self, after: Self) -> Self {
                Self {
                    ecn: if before.ecn == after.ecn { self.ecn } else { after.ecn },
                    $($name: if before.$name == after.$name { self.$name } else { after.$name },)*
                }
            }
        }
    };
}

const MBPS: RangeInclusive<u32> = 1..=1_000_000;
const MICROS: RangeInclusive<u32> = 1..=1_000_000;

settings! {
    /// The most that the queue pair sends, in kbit/s: at least 1000, or 0 for no limit.
    rate_limit_kbps = 0 in 0..=u32::MAX,
    /// The most that leaves at once while the rate is limited or lowered. 0 chooses a
    /// millisecond's worth, up to 128 KiB.
    max_burst_bytes = 0 in 0..=u32::MAX,
    /// The least time between two CNPs to the peer.
    cnp_interval_us = 50 in 0..=1_000_000,
    /// The DSCP that CNPs carry.
    cnp_dscp = 48 in 0..=63,
    /// The rate that the first CNP cuts from. Once back there, the queue pair is not paced.
    dcqcn_line_rate_mbps = 25_000 in MBPS,
    /// The rate is never cut below this.
    dcqcn_min_rate_mbps = 1 in MBPS,
    /// The least time between two cuts.
    dcqcn_cut_interval_us = 50 in 0..=1_000_000,
    /// How often alpha is updated. A cut takes alpha ÷ 2 of the rate.
    dcqcn_alpha_period_us = 12 in MICROS,
    /// The weight of each update, in 1024ths.
    dcqcn_alpha_gain = 5 in 1..=1024,
    /// How often the rate rises while no CNP comes.
    dcqcn_increase_period_us = 300 in MICROS,
    /// The first steps by which it rises.
    dcqcn_additive_step_mbps = 5 in MBPS,
    /// The later steps.
    dcqcn_hyper_step_mbps = 50 in MBPS,
}

/// One member of the settings.
#[derive(Debug)]
pub struct Number<'a> {
    pub name: &'static str,
    pub range: RangeInclusive<u32>,
    pub value: &'a mut u32,
}

impl CongestionSettings {
    /// The lowest rate limit. Below it, one frame could take longer than the peer waits.
    pub const MIN_RATE_LIMIT_KBPS: u32 = 1000;

    /// Says which member is out of range, if one is.
    #[doc(hidden)]
    pub fn check(mut self) -> Result<(), String> {
        let (limit, least) = (self.rate_limit_kbps, Self::MIN_RATE_LIMIT_KBPS);
        if (1..least).contains(&limit) {
            return Err(format!("rate_limit_kbps is {limit}; set it to 0, or to {least} or more"));
        }
        if self.dcqcn_min_rate_mbps > self.dcqcn_line_rate_mbps {
            return Err("dcqcn_min_rate_mbps is above dcqcn_line_rate_mbps".into());
        }
        match self.numbers().find(|number| !number.range.contains(number.value)) {
            None => Ok(()),
            Some(Number { name, range, value }) => {
                let (least, most) = range.into_inner();
                Err(format!("{name} is {value}; set it to a number from {least} to {most}"))
            }
        }
    }
}
