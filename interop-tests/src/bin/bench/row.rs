//! What a run measured, and what many rounds of it come to.

use std::fmt;

/// One run's figure.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    /// The contender, such as "rfx" or "TCP".
    pub who: &'static str,
    pub value: f64,
    pub unit: &'static str,
    /// CPU time at both ends for each byte of payload, in nanoseconds.
    pub cpu_per_byte: Option<f64>,
}

impl Sample {
    #[track_caller]
    pub fn new(who: &'static str, value: f64, unit: &'static str) -> Self {
        assert!(value.is_finite(), "{who} measured {value} {unit}");
        Self { who, value, unit, cpu_per_byte: None }
    }

    pub fn named(self, who: &'static str) -> Self {
        Self { who, ..self }
    }
}

/// A stream of messages, and how many cores it kept busy.
#[derive(Clone, Copy, Debug)]
pub struct Rate {
    pub who: &'static str,
    pub per_second: f64,
    /// The payload of each.
    pub bytes: u32,
    pub cores: Option<f64>,
}

impl Rate {
    pub fn gigabits(self) -> Sample {
        self.sample(self.per_second * f64::from(self.bytes) * 8e-9, "Gbit/s")
    }

    pub fn millions(self) -> Sample {
        self.sample(self.per_second * 1e-6, "M/s")
    }

    fn sample(self, value: f64, unit: &'static str) -> Sample {
        let bytes_per_ns = self.per_second * f64::from(self.bytes) * 1e-9;
        let cpu_per_byte = self.cores.map(|cores| cores / bytes_per_ns);
        Sample { cpu_per_byte, ..Sample::new(self.who, value, unit) }
    }
}

/// A bound on a row's median ratio or, if it has no baseline, on its median.
#[derive(Clone, Copy, Debug)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    Below(f64),
}

impl Target {
    pub fn bound(self) -> f64 {
        let (Self::AtLeast(bound) | Self::AtMost(bound) | Self::Below(bound)) = self;
        bound
    }

    fn is_met_by(self, value: f64) -> bool {
        match self {
            Self::AtLeast(bound) => value >= bound,
            Self::AtMost(bound) => value <= bound,
            Self::Below(bound) => value < bound,
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let sign = match self {
            Self::AtLeast(_) => '≥',
            Self::AtMost(_) => '≤',
            Self::Below(_) => '<',
        };
        write!(f, "{sign} {}", self.bound())
    }
}

/// One piece of work, with a sample from each round.
#[derive(Debug)]
pub struct Row {
    pub work: String,
    pub target: Option<Target>,
    /// Never empty.
    pub subject: Vec<Sample>,
    /// Empty, or one for each of `subject`.
    pub baseline: Vec<Sample>,
}

impl Row {
    pub fn ratios(&self) -> Vec<f64> {
        self.subject.iter().zip(&self.baseline).map(|(a, b)| a.value / b.value).collect()
    }

    pub fn ratio(&self) -> Option<Spread> {
        Spread::of(self.ratios())
    }

    pub fn is_met(&self) -> Option<bool> {
        let judged = self.ratio().or_else(|| Spread::of_values(&self.subject))?;
        Some(self.target?.is_met_by(judged.median))
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Spread {
    pub least: f64,
    pub median: f64,
    pub most: f64,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        let (least, most) = (*values.first()?, *values.last()?);
        let median = values[(values.len() - 1) / 2].midpoint(values[values.len() / 2]);
        Some(Self { least, median, most })
    }

    pub fn of_values(samples: &[Sample]) -> Option<Self> {
        Self::of(samples.iter().map(|sample| sample.value))
    }

    pub fn of_cpu(samples: &[Sample]) -> Option<Self> {
        Self::of(samples.iter().filter_map(|sample| sample.cpu_per_byte))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(subject: &[f64], baseline: &[f64], target: Target) -> Row {
        let samples = |values: &[f64]| values.iter().map(|&v| Sample::new("", v, "")).collect();
        let (subject, baseline) = (samples(subject), samples(baseline));
        Row { work: String::new(), target: Some(target), subject, baseline }
    }

    #[test]
    fn a_target_judges_the_median_of_the_ratios_and_not_the_ratio_of_the_medians() {
        let row = row(&[1.0, 8.0, 9.0], &[2.0, 16.0, 3.0], Target::AtLeast(0.85));
        assert_eq!(row.ratio(), Some(Spread { least: 0.5, median: 0.5, most: 3.0 }));
        assert_eq!(row.is_met(), Some(false));
    }

    #[test]
    fn without_a_baseline_it_judges_the_median() {
        let met = |target| row(&[4.0, 1.0, 2.0, 9.0], &[], target).is_met();
        assert_eq!([Target::AtMost(3.0), Target::Below(3.0)].map(met), [Some(true), Some(false)]);
    }
}
