//! Whose ports they are: one interface of one container, on one network.

use nftsvc::IpNet;

use crate::failure::{Code, Failure};
use crate::field::Field;

/// The kernel keeps the beginning of a long id, and that must have all of the network's name.
pub const LONGEST_NETWORK_NAME: usize = 90;
const NAME: &str = "a letter or digit, then letters, digits, '_', '.' or '-'";

pub struct Attachment {
    /// Of its Service.
    pub id: String,
    interface: String,
}

/// Neither a network's name nor a container's id can hold a slash.
pub fn service_id(network: &str, container: &str, interface: &str) -> String {
    format!("{network}/{container}/{interface}")
}

pub fn network_name<'a>(network: &Field<'a>) -> Result<&'a str, Failure> {
    let field = network.get("name")?;
    let name = field.text()?.filter(|it| is_name(it));
    name.ok_or_else(|| field.is_not(Code::Invalid, NAME))
}

impl Attachment {
    /// From the environment. Only a DEL may come without the container's namespace.
    pub fn read(network: &Field<'_>, needs_namespace: bool) -> Result<Self, Failure> {
        let mut faults = Vec::new();
        let mut variable = |name, is_valid: fn(&str) -> bool, what| {
            let value = std::env::var_os(name).unwrap_or_default();
            let text = value.to_str().filter(|it| is_valid(it));
            if value.is_empty() {
                faults.push(format!("{name}: it is missing"));
            } else if text.is_none() {
                faults.push(format!("{name}: {value:?} is not {what}"));
            }
            text.unwrap_or_default().to_owned()
        };
        let container = variable("CNI_CONTAINERID", is_name, NAME);
        let interface = variable("CNI_IFNAME", is_interface, "the name of an interface");
        if needs_namespace {
            variable("CNI_NETNS", |_| true, "text");
        }
        if !faults.is_empty() {
            return Err(Code::Environment.because(faults.join("; ")));
        }
        let id = service_id(network_name(network)?, &container, &interface);
        Ok(Self { id, interface })
    }

    /// Its first address in each IP version, with its subnet, from the earlier plugins' result.
    pub fn addresses(&self, result: &Field<'_>) -> Result<Vec<IpNet>, Failure> {
        let (interfaces, mut found) = (result.get("interfaces")?.items()?, Vec::<IpNet>::new());
        for ip in result.get("ips")?.items()? {
            let (field, what) = (ip.get("address")?, "an address with a prefix length");
            let address: Option<IpNet> = field.parse(what)?;
            let address = address.ok_or_else(|| field.is_not(Code::Invalid, what))?;
            let index = ip.get("interface")?.integer()?;
            let is_ours = match index.and_then(|it| interfaces.get(usize::try_from(it).ok()?)) {
                Some(it) if it.get("sandbox")?.text()?.is_none() => false,
                Some(it) => it.get("name")?.text()? == Some(&self.interface),
                None => true,
            };
            let is_v4 = address.addr().is_ipv4();
            if is_ours && found.iter().all(|it| it.addr().is_ipv4() != is_v4) {
                found.push(address);
            }
        }
        Ok(found)
    }
}

fn is_name(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "_.-".contains(c);
    text.starts_with(|c: char| c.is_ascii_alphanumeric()) && text.chars().all(is_allowed)
}

fn is_interface(text: &str) -> bool {
    let is_forbidden = |c: char| c.is_whitespace() || "/:".contains(c);
    text.len() < 16 && !matches!(text, "." | "..") && !text.contains(is_forbidden)
}
