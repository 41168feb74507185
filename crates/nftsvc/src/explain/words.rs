//! Explanations in a person's words.

use std::fmt;

use super::explanation::{Choice, Explanation, Fate, Outcome, Reason};
use crate::model::OneLine;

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
                step.rule()
                    .into_iter()
                    .try_for_each(|rule| write!(f, ": {rule}"))?;
            }
        }
        Ok(())
    }
}

impl Explanation {
    fn heading(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Some((service, _, kind)), Some(choice)) = (&self.frontend, self.choice) else {
            return f.write_str("chance decides:");
        };
        let client = self.packet.source;
        write!(
            f,
            "served: {} takes it at its {kind}, and ",
            OneLine(service)
        )?;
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
        let to = self.packet.destination;
        match outcome.fate {
            Fate::Refused(reason) => return self.reason(f, "refused", reason, outcome),
            Fate::Dropped(reason) => return self.reason(f, "dropped", reason, outcome),
            Fate::Endpoint(endpoint) => write!(f, "{endpoint}")?,
            Fate::Redirected(target) => {
                write!(f, "redirected: another table sends it to {target}")?
            }
            Fate::Untouched => {
                match (&self.bypassed, &self.near_miss) {
                    (Some(service), _) => write!(
                        f,
                        "untouched: {} has {to}, but no rule serves the packet",
                        OneLine(service)
                    )?,
                    (None, Some(service)) => write!(
                        f,
                        "untouched: {} has node port {}, but {} {}",
                        OneLine(service),
                        to.port,
                        to.ip,
                        if self.to_node {
                            "does not serve node ports"
                        } else {
                            "is not an address of the node"
                        }
                    )?,
                    (None, None) => write!(f, "untouched: no Service has {to}")?,
                }
                f.write_str(match self.to_node {
                    true => ", so it goes to the node itself",
                    false => ", so it is routed as usual",
                })?;
            }
        }
        match (outcome.masqueraded, outcome.fate) {
            (true, _) if outcome.hairpin => f.write_str(", masqueraded: it is the client itself"),
            (true, _) => f.write_str(", masqueraded"),
            (false, Fate::Endpoint(_)) => write!(f, ", which sees {}", self.packet.source),
            (false, _) => Ok(()),
        }
    }

    fn reason(
        &self,
        f: &mut fmt::Formatter<'_>,
        verb: &str,
        reason: Reason,
        outcome: &Outcome,
    ) -> fmt::Result {
        let (from, to) = (self.packet.source, self.packet.destination);
        let service = self.service().or(self.near_miss.as_deref());
        let service = OneLine(service.unwrap_or("a Service"));
        write!(f, "{verb}")?;
        if outcome.destination != self.packet.destination() {
            write!(f, " on its way to {}", outcome.destination)?;
        }
        match reason {
            Reason::SourceRanges => write!(f, ": {from} is outside the source ranges of {service}"),
            Reason::NoEndpoints => write!(f, ": {service} has no usable endpoint for {to}"),
            Reason::NoLocalEndpoints => write!(
                f,
                ": {service} has a Local policy for {}, and no usable endpoint on this node",
                if self.from_outside {
                    "outside clients"
                } else {
                    "its cluster IP"
                }
            ),
            Reason::NoSuchPort => write!(
                f,
                ": {} is the cluster IP of {service}, which has no port {}/{}",
                to.ip, to.port, to.protocol
            ),
            Reason::UnassignedAddress => {
                write!(
                    f,
                    ": {} is in a Service network, and no Service has it",
                    to.ip
                )
            }
            Reason::OtherRule => match outcome.trace.last() {
                Some(step) => write!(f, " by {step}"),
                None => Ok(()),
            },
        }
    }
}
