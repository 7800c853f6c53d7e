//! A survey as OpenMetrics text, in which each family's samples must stand together.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};

use rfx_rnic::stat::{Flow, Rate};

use super::query::{Device, Survey};

/// By name and type, each sample's labels and value.
#[derive(Default)]
struct Families(BTreeMap<(String, &'static str), BTreeMap<String, String>>);

pub fn write(out: &mut dyn Write, survey: &Survey) -> io::Result<()> {
    let mut families = Families::default();
    families.gauge("devices", "", survey.devices.len());
    families.gauge("unanswered_devices", "", survey.unanswered.len());
    survey.devices.iter().for_each(|device| families.device(device));
    for ((name, kind), samples) in families.0 {
        writeln!(out, "# TYPE rfx_{name} {kind}")?;
        let suffix = if kind == "counter" { "_total" } else { "" };
        for (labels, value) in samples {
            let labels = if labels.is_empty() { labels } else { format!("{{{labels}}}") };
            writeln!(out, "rfx_{name}{suffix}{labels} {value}")?;
        }
    }
    writeln!(out, "# EOF")
}

/// `labels`, and one more. Its value has no control character left.
fn with(labels: &str, name: &str, value: impl Display) -> String {
    let value = value.to_string().replace('\\', r"\\").replace('"', "\\\"");
    format!("{labels},{name}=\"{value}\"")
}

impl Families {
    fn add(&mut self, name: &str, kind: &'static str, labels: &str, value: impl Display) {
        self.0.entry((name.into(), kind)).or_default().insert(labels.into(), value.to_string());
    }

    fn gauge(&mut self, name: &str, labels: &str, value: impl Display) {
        self.add(name, "gauge", labels, value);
    }

    fn rate(&mut self, prefix: &str, labels: &str, rate: Rate) {
        self.gauge(&format!("{prefix}bytes_per_second"), labels, rate.bytes_per_second);
        self.gauge(&format!("{prefix}messages_per_second"), labels, rate.messages_per_second);
    }

    fn device(&mut self, Device { pid, snapshot, .. }: &Device) {
        let labels = with(&format!("pid=\"{pid}\""), "program", &snapshot.program);
        let labels = &with(&with(&labels, "interface", &snapshot.interface), "slot", snapshot.slot);
        self.gauge("queue_pairs", labels, snapshot.queue_pairs);
        self.gauge("failed_queue_pairs", labels, snapshot.failed_queue_pairs);
        self.rate("", &with(labels, "direction", "out"), snapshot.sent);
        self.rate("", &with(labels, "direction", "in"), snapshot.received);
        self.gauge("held_messages", labels, snapshot.held_messages);
        self.gauge("oldest_held_seconds", labels, snapshot.oldest_held_seconds.unwrap_or(0.0));
        if let Some(it) = snapshot.commit_latency {
            for (quantile, seconds) in
                [("0.5", it.p50_seconds), ("0.99", it.p99_seconds), ("1.0", it.max_seconds)]
            {
                self.add(
                    "commit_latency_seconds",
                    "summary",
                    &with(labels, "quantile", quantile),
                    seconds,
                );
            }
        }
        for (name, count) in &snapshot.counters {
            match name.strip_prefix("dropped_") {
                Some(why) => {
                    self.add("dropped", "counter", &with(labels, "reason", why), count.total)
                }
                None => self.add(name, "counter", labels, count.total),
            }
        }
        for group in &snapshot.groups {
            let labels = with(&with(labels, "direction", &group.direction), "limit", &group.limit);
            self.gauge("flows", &labels, group.flows);
        }
        snapshot.flows.iter().for_each(|flow| self.flow(labels, flow));
    }

    fn flow(&mut self, labels: &str, flow: &Flow) {
        let peer = flow.peer.map(|peer| peer.to_string()).unwrap_or_default();
        let labels = with(&with(labels, "qpn", flow.qpn), "peer", peer);
        let labels = &with(&labels, "direction", &flow.direction);
        self.rate("flow_", labels, flow.rate);
        self.gauge("flow_limit_ratio", &with(labels, "limit", &flow.limit), flow.limit_share);
        for domain in &flow.domains {
            let labels = &with(labels, "domain", &domain.name);
            for (name, value) in [
                ("domain_credits", Some(domain.credits)),
                ("domain_credits_in_use", Some(domain.in_use)),
                ("domain_latency_seconds", domain.latency_seconds),
                ("domain_bound_bytes_per_second", domain.bound_bytes_per_second),
            ] {
                value.into_iter().for_each(|value| self.gauge(name, labels, value));
            }
        }
    }
}
