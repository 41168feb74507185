//! Verdicts, in both directions.

use super::attr;
use super::common::{Encoded, name, put_name};
use crate::model::{ChainId, Rule, Statement, Verdict};
use crate::netlink::{Attributes, Writer};

pub(super) const JUMP: i32 = -3;
pub(super) const GOTO: i32 = -4;

pub(super) fn put_verdict(out: &mut Writer, kind: u16, verdict: &Verdict) -> Encoded {
    let code = match verdict {
        Verdict::Drop => 0,
        Verdict::Accept => 1,
        Verdict::Continue => -1,
        Verdict::Jump(_) => JUMP,
        Verdict::Goto(_) => GOTO,
        Verdict::Return => -5,
    };
    let (data, inner) = (out.begin(kind), out.begin(attr::data::VERDICT));
    out.u32(attr::verdict::CODE, code as u32);
    verdict
        .chain()
        .map_or(Ok(()), |chain| put_name(out, attr::verdict::CHAIN, chain))?;
    out.end(inner);
    out.end(data);
    Ok(())
}

pub(crate) fn verdict(verdict: Attributes<'_>) -> Option<Verdict> {
    let chain = || name(verdict, attr::verdict::CHAIN).map(ChainId::of);
    Some(match verdict.u32(attr::verdict::CODE)? as i32 {
        0 => Verdict::Drop,
        1 => Verdict::Accept,
        -1 => Verdict::Continue,
        JUMP => Verdict::Jump(chain()?),
        GOTO => Verdict::Goto(chain()?),
        -5 => Verdict::Return,
        _ => return None,
    })
}

impl Rule {
    /// The name of the chain that the rule jumps or goes to, also if the rule is opaque.
    pub fn target(&self) -> Option<&str> {
        match self.statements().last()? {
            Statement::Verdict(verdict) => verdict.chain(),
            Statement::Raw(raw) if &*raw.name == "immediate" => {
                let data = Attributes(&raw.data).nested(attr::immediate::DATA)?;
                data.nested(attr::data::VERDICT)?.str(attr::verdict::CHAIN)
            }
            _ => None,
        }
    }
}
