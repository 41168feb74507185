//! Explanations in a person's words.

use std::fmt;

use super::explanation::{Choice, Explanation, Fate, Outcome, Reason};
use crate::model::{Destination, OneLine, Protocol};

impl fmt::Display for Explanation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Without a choice there is one outcome, unless another table draws lots.
        let listed = self.choice.is_some() || self.outcomes.len() > 1;
        if listed {
            self.heading(f)?;
        }
        for outcome in &self.outcomes {
            if listed {
                write!(f, "\n  {:5.1}%  ", 100.0 * outcome.odds)?;
            }
            self.outcome(f, outcome)?;
            let steps = if f.alternate() { outcome.trace() } else { &[] };
            let indent = if listed { 12 } else { 2 };
            for step in steps {
                write!(f, "\n{:indent$}{step}", "")?;
                step.rule().map_or(Ok(()), |rule| write!(f, ": {rule}"))?;
            }
        }
        let is_admitted = self.fate() != Some(Fate::Dropped(Reason::SourceRanges));
        if self.is_direct && self.from_outside && is_admitted {
            f.write_str(
                "\nforwarding is direct: where a second datapath takes the packet first, it goes \
                 unchanged to an endpoint on any node",
            )?;
        }
        Ok(())
    }
}

impl Explanation {
    fn heading(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Some((service, to, kind)), Some(choice)) = (&self.frontend, self.choice) else {
            return f.write_str("chance decides:");
        };
        let (client, service) = (self.packet.source, OneLine(service));
        let extent = match to.protocol {
            Protocol::Any => ", which has the whole address".into(),
            _ if to.is_range() => format!(", which has ports {}-{}", to.port, to.last),
            _ => String::new(),
        };
        write!(f, "served: {service} takes it at its {kind}{extent}, and ")?;
        let endpoint = match self.from_outside {
            true => "an endpoint on this node",
            false => "an endpoint",
        };
        match choice {
            Choice::Random => write!(f, "picks {endpoint} at random"),
            Choice::RandomThenRemembered => {
                write!(f, "picks {endpoint} at random, which {client} then keeps")
            }
            Choice::Remembered => write!(f, "remembers the endpoint of {client}"),
            Choice::FlowHash => write!(f, "picks {endpoint} by the client's address and port"),
            Choice::SourceHash => write!(f, "picks {endpoint} by the client's address"),
        }
    }

    fn outcome(&self, f: &mut fmt::Formatter<'_>, outcome: &Outcome) -> fmt::Result {
        match outcome.fate {
            Fate::Refused(reason) => return write!(f, "refused{}", self.why(reason, outcome)),
            Fate::Dropped(reason) => return write!(f, "dropped{}", self.why(reason, outcome)),
            Fate::Endpoint(endpoint) => write!(f, "{endpoint}")?,
            Fate::Redirected(to) => write!(f, "redirected: another table sends it to {to}")?,
            Fate::Untouched => write!(f, "untouched: {}", self.why_untouched())?,
        }
        if let Some(given) = outcome.source.filter(|_| outcome.masqueraded) {
            return write!(f, ", which sees {given} in place of the client");
        }
        match (outcome.masqueraded, outcome.fate) {
            (true, _) if outcome.hairpin => f.write_str(", masqueraded: it is the client itself"),
            (true, _) => f.write_str(", masqueraded"),
            (false, Fate::Endpoint(_)) => write!(f, ", which sees {}", self.packet.source),
            (false, _) => Ok(()),
        }
    }

    fn why_untouched(&self) -> String {
        let to @ Destination { ip, port, .. } = self.packet.destination;
        let so = match self.to_node {
            true => "goes to the node itself",
            false => "is routed as usual",
        };
        let why = match (&self.bypassed, &self.near_miss) {
            (Some(service), _) => format!(
                "{} has {to}, but no rule serves the packet",
                OneLine(service)
            ),
            (None, Some((service, kind))) => {
                let but = match self.to_node {
                    true => format!("does not serve {kind}s"),
                    false => "is not an address of the node".into(),
                };
                format!("{} has {kind} {port}, but {ip} {but}", OneLine(service))
            }
            (None, None) => format!("no Service has {to}"),
        };
        format!("{why}, so it {so}")
    }

    /// What follows "refused" or "dropped".
    fn why(&self, reason: Reason, outcome: &Outcome) -> String {
        let (from, to) = (self.packet.source, self.packet.destination);
        let (ip, protocol, port) = (to.ip, to.protocol, to.port);
        let service = self.service().or(self.near_miss.as_ref().map(|it| &*it.0));
        let service = OneLine(service.unwrap_or("a Service"));
        let step = outcome.trace.last();
        let whom = ["its cluster IP", "outside clients"][usize::from(self.from_outside)];
        let why = match reason {
            Reason::SourceRanges => format!(": {from} is outside the source ranges of {service}"),
            Reason::NoEndpoints => format!(": {service} has no usable endpoint for {to}"),
            Reason::NoLocalEndpoints => format!(
                ": {service} has a Local policy for {whom}, and no usable endpoint on this node"
            ),
            Reason::NoSuchPort => format!(
                ": {ip} is the cluster IP of {service}, which has no port {port}/{protocol}"
            ),
            Reason::UnassignedAddress => {
                format!(": {ip} is in a Service network, and no Service has it")
            }
            Reason::Loopback => ": only the node itself may reach loopback".into(),
            Reason::OtherRule => step.map(|it| format!(" by {it}")).unwrap_or_default(),
        };
        match outcome.destination == self.packet.destination() {
            true => why,
            false => format!(" on its way to {}{why}", outcome.destination),
        }
    }
}
