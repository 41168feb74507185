//! The objects of a cluster, kept up to date one at a time.

mod node;
mod service;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::SystemTime;

use foldhash::fast::RandomState;
use indexmap::{IndexMap, IndexSet};
use ipnet::IpNet;
use nftsvc::{Config, IpVersion, Masquerade, Service};

use crate::config::ProxyConfig;
use crate::manifest::Manifest;
use crate::notice::{Notice, Severity};
use crate::object::{Audience, Body, Kind, NodeSpec, Object, ServiceSpec, Slice};

/// Bounds memory in a program that never calls [`Cluster::take_trigger_times`].
const MOST_TRIGGER_TIMES: usize = 1 << 16;

type Map<T> = IndexMap<Arc<str>, T, RandomState>;

/// What one node knows of its cluster, and the Services and [`Config`] that follow from it.
///
/// The time to put or delete an object, or to build a Service, depends on that object and its
/// Service, and not on the size of the cluster.
///
/// ```
/// use nftsvc_kube::{Cluster, Kind, ProxyConfig, read_objects};
///
/// let web = b"{kind: Service, metadata: {name: web}, spec: {clusterIP: 10.96.0.9, ports: [{port: 80}]}}";
/// let mut cluster = Cluster::new("node-a", ProxyConfig::default(), nftsvc::Config::new());
/// cluster.extend(read_objects(web)?.objects);
/// assert_eq!(cluster.take_changed(), ["default/web".into()]);
/// assert!(cluster.service("default/web").is_some()); // for `Dataplane::upsert`
///
/// cluster.delete(Kind::Service, "default/web");
/// assert_eq!(cluster.take_changed(), ["default/web".into()]);
/// assert!(cluster.service("default/web").is_none()); // for `Dataplane::remove`
/// # Ok::<(), nftsvc_kube::ReadError>(())
/// ```
#[derive(Clone, Debug)]
pub struct Cluster {
    node_name: String,
    proxy: ProxyConfig,
    base: Config,
    proxy_name: Option<Box<str>>,
    skip: BTreeSet<String>,

    node: Option<Box<NodeSpec>>,
    node_deleted: bool,
    other_nodes: BTreeSet<Arc<str>>,
    cidrs: BTreeMap<Arc<str>, Vec<IpNet>>,
    services: Map<Entry>,
    slices: Map<Box<Slice>>,
    /// Services that files have in our own format.
    plain: Map<Service>,
    /// The cluster IPs of the Services that are skipped.
    skipped: BTreeMap<Arc<str>, Vec<IpNet>>,
    /// Services in files that we do not serve, so that `unmatched` does not warn of their slices.
    unserved: BTreeSet<Arc<str>>,

    changed: IndexSet<Arc<str>, RandomState>,
    config_changed: bool,
    notices: Vec<Notice>,
    trigger_times: Vec<(IpVersion, SystemTime)>,
    started: SystemTime,
}

/// A Service and its slices, which may arrive first.
#[derive(Clone, Debug, Default)]
struct Entry {
    spec: Option<Box<ServiceSpec>>,
    slices: Vec<Arc<str>>,
}

impl Cluster {
    /// An empty cluster, seen from the Node of this name.
    ///
    /// `base` gives what Kubernetes has no say in, such as the table's name and the priorities. Its
    /// node, pods, Service networks and `masquerade_all` are replaced. The mark bit is that of `proxy`,
    /// unless `base` has another [way of masquerading](Config::masquerade) than the default.
    pub fn new(node_name: impl Into<String>, proxy: ProxyConfig, mut base: Config) -> Self {
        if base.get_masquerade() == Masquerade::default() {
            base = base.masquerade(Masquerade::Mark(proxy.masquerade_bit));
        }
        Self {
            node_name: node_name.into(),
            proxy,
            base,
            proxy_name: None,
            skip: BTreeSet::new(),
            node: None,
            node_deleted: false,
            other_nodes: BTreeSet::new(),
            cidrs: BTreeMap::new(),
            services: Map::default(),
            slices: Map::default(),
            plain: Map::default(),
            skipped: BTreeMap::new(),
            unserved: BTreeSet::new(),
            changed: IndexSet::default(),
            config_changed: false,
            notices: Vec::new(),
            trigger_times: Vec::new(),
            started: SystemTime::now(),
        }
    }

    /// Serves only the Services whose label `service.kubernetes.io/service-proxy-name` has this
    /// value, and drops nothing in ServiceCIDRs. Call it before putting objects.
    #[must_use]
    pub fn proxy_name(mut self, name: impl AsRef<str>) -> Self {
        self.proxy_name = Some(name.as_ref().into());
        self
    }

    /// Does not serve these Services (`NAMESPACE/NAME`), and neither refuses nor drops packets to
    /// their cluster IPs. Call it before putting objects.
    #[must_use]
    pub fn skip(mut self, ids: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.skip.extend(ids.into_iter().map(Into::into));
        self
    }

    /// Adds or replaces an object, and tells whether that changed anything that we use.
    pub fn put(&mut self, object: Object) -> bool {
        let (id, mut notices) = (object.id, object.notices);
        let mut relevant = true;
        let changed = match object.body {
            Body::Node(_) if *id != self.node_name => {
                self.other_nodes.insert(id);
                return false;
            }
            Body::Node(node) => node.is_some_and(|node| self.set_node(node)),
            Body::ServiceCidr(networks) => self.set_cidr(id, Some(networks)),
            Body::Service(spec) => {
                relevant = self.is_ours(&spec.audience, false) && !spec.dns_only;
                if spec.skip || self.skip.contains(&*id) {
                    // Warnings are about how it is served, and it is not.
                    notices.retain(|notice| notice.severity() == Severity::Error);
                }
                self.set_service(id, Some(spec).filter(|_| relevant))
            }
            Body::Slice(slice) => {
                relevant = self.is_ours(&slice.audience, true);
                self.set_slice(id, Some(slice).filter(|_| relevant))
            }
        };
        if relevant {
            self.notices.extend(notices);
        }
        changed
    }

    /// Puts the objects and Services of a file, and takes over its notices. It warns of one that replaces
    /// a different one, as files should not disagree.
    pub fn load(&mut self, manifest: Manifest) {
        self.notices.extend(manifest.notices);
        for object in manifest.objects {
            let (kind, id) = (object.kind(), object.id.clone());
            let known = match kind {
                Kind::Node => self.node.is_some(),
                Kind::ServiceCidr => self.cidrs.contains_key(&id),
                Kind::Service => self.plain.swap_remove(&id).is_some() || self.serves(&id),
                Kind::EndpointSlice => self.slices.contains_key(&id),
            };
            if self.put(object) && known {
                let text = format_args!("{kind} {id} is given twice, and the later one counts");
                self.notices.push(Notice::warning(text));
            }
            if kind == Kind::Service && !self.serves(&id) {
                self.unserved.insert(id);
            }
        }
        for service in manifest.services {
            let id = Arc::<str>::from(service.id());
            let replaces_object = self.serves(&id) && self.set_service(id.clone(), None);
            if replaces_object || self.plain.get(&id).is_some_and(|old| *old != service) {
                let text = format_args!("Service {id} is given twice, and the later one counts");
                self.notices.push(Notice::warning(text));
            }
            self.changed.insert(id.clone());
            self.plain.insert(id, service);
        }
    }

    fn serves(&self, id: &str) -> bool {
        self.services.get(id).is_some_and(|it| it.spec.is_some())
    }

    /// Deletes the object with this [id](Object::id), and tells whether that changed anything.
    ///
    /// The last addresses of our own Node stay in use, so that its rules keep working.
    pub fn delete(&mut self, kind: Kind, id: &str) -> bool {
        match kind {
            Kind::Node if id == self.node_name => !std::mem::replace(&mut self.node_deleted, true),
            Kind::Node => {
                self.other_nodes.remove(id);
                false
            }
            Kind::ServiceCidr => self.set_cidr(id.into(), None),
            Kind::Service => self.set_service(id.into(), None),
            Kind::EndpointSlice => self.set_slice(id.into(), None),
        }
    }

    /// Deletes the objects of a kind whose ids `keep` refuses, as is needed after a fresh list.
    pub fn retain(&mut self, kind: Kind, mut keep: impl FnMut(&str) -> bool) -> bool {
        let own = self.node.as_ref().map(|_| self.node_name.as_str().into());
        let ids: Vec<Arc<str>> = match kind {
            Kind::Node => self.other_nodes.iter().cloned().chain(own).collect(),
            Kind::ServiceCidr => self.cidrs.keys().cloned().collect(),
            Kind::Service => {
                Vec::from_iter(self.services.keys().chain(self.skipped.keys()).cloned())
            }
            Kind::EndpointSlice => self.slices.keys().cloned().collect(),
        };
        let gone = ids.iter().filter(|id| !keep(id));
        gone.fold(false, |changed, id| self.delete(kind, id) | changed)
    }

    /// The ids of the Services that may have changed or gone since the last call.
    ///
    /// They pile up until then, so a program that runs for long calls this, and
    /// [`take_notices`](Self::take_notices), even if it always builds all [`services`](Self::services).
    pub fn take_changed(&mut self) -> Vec<Arc<str>> {
        std::mem::take(&mut self.changed).into_iter().collect()
    }

    /// Whether [`config`](Self::config) may have changed since the last call.
    pub fn take_config_changed(&mut self) -> bool {
        std::mem::take(&mut self.config_changed)
    }

    /// What was wrong with the objects put since the last call.
    ///
    /// A Service that cannot be used at all is not among them: it is built as an
    /// [invalid](nftsvc::Service::invalid) one, which the compiler reports.
    pub fn take_notices(&mut self) -> Vec<Notice> {
        std::mem::take(&mut self.notices)
    }

    /// For the slices that changed since the last call, when the pod or Service change behind each
    /// happened (the annotation `last-change-trigger-time`). Times from before this `Cluster` was made
    /// are left out, and so are all but the first 65,536.
    pub fn take_trigger_times(&mut self) -> Vec<(IpVersion, SystemTime)> {
        std::mem::take(&mut self.trigger_times)
    }

    /// The label selector under which the API server sends the objects of a kind that we use.
    pub fn label_selector(&self, kind: Kind) -> String {
        const PROXY: &str = "service.kubernetes.io/service-proxy-name";
        const HEADLESS: &str = "service.kubernetes.io/headless";
        match (kind, &self.proxy_name) {
            (Kind::Node | Kind::ServiceCidr, _) => String::new(),
            (_, None) => format!("!{PROXY},!{HEADLESS}"),
            (Kind::Service, Some(name)) => format!("{PROXY}={name},!{HEADLESS}"),
            (Kind::EndpointSlice, Some(_)) => format!("!{HEADLESS}"),
        }
    }

    /// Whether the labels address this proxy. A hand-written slice may omit its Service's proxy name.
    fn is_ours(&self, audience: &Audience, may_omit_name: bool) -> bool {
        let omitted = may_omit_name && audience.proxy_name.is_none();
        !audience.headless && (omitted || audience.proxy_name == self.proxy_name)
    }

    fn set_node(&mut self, node: Box<NodeSpec>) -> bool {
        let was_deleted = std::mem::take(&mut self.node_deleted);
        if self.node.is_none() {
            self.changed.extend(self.services.keys().cloned());
        }
        let changed = self.node.as_ref() != Some(&node);
        self.node = Some(node);
        self.config_changed |= changed;
        changed || was_deleted
    }

    fn set_cidr(&mut self, id: Arc<str>, networks: Option<Vec<IpNet>>) -> bool {
        let changed = replace(&mut self.cidrs, id, networks);
        self.config_changed |= changed;
        changed
    }

    fn set_service(&mut self, id: Arc<str>, mut spec: Option<Box<ServiceSpec>>) -> bool {
        let skipped = spec.take_if(|spec| spec.skip || self.skip.contains(&*id));
        let ips = skipped.map(|spec| spec.cluster_ips.iter().map(|&ip| ip.into()).collect());
        let skip_changed = replace(&mut self.skipped, id.clone(), ips);
        self.config_changed |= skip_changed;
        self.update(id, |entry| {
            let changed = entry.spec != spec;
            entry.spec = spec;
            changed
        }) || skip_changed
    }

    fn set_slice(&mut self, id: Arc<str>, mut new: Option<Box<Slice>>) -> bool {
        let old = self.slices.swap_remove(&id);
        let old_owner = old.as_ref().and_then(|old| old.owner.clone());
        if let Some(slice) = &mut new {
            slice.place(&self.node_name);
            // If the label that names the Service is unreadable, the slice stays with its former one.
            if let (None, Some(fault)) = (&slice.owner, &slice.fault) {
                let text = format_args!("EndpointSlice {id}: {fault}");
                self.notices.push(Notice::error(text));
                slice.owner.clone_from(&old_owner);
            }
        }
        let new = new.filter(|slice| slice.owner.is_some());
        let trigger = |slice: &Option<Box<Slice>>| slice.as_ref()?.trigger;
        let changed = match (&old, &new) {
            (Some(old), Some(new)) => !old.serves_like(new),
            (old, new) => old.is_some() || new.is_some(),
        };
        let has_room = self.trigger_times.len() < MOST_TRIGGER_TIMES;
        if changed && has_room && trigger(&new) != trigger(&old) {
            let recent = trigger(&new).filter(|&(_, time)| time > self.started);
            self.trigger_times.extend(recent);
        }
        let new_owner = new.as_ref().and_then(|new| new.owner.clone());
        let moved = old_owner != new_owner;
        if let Some(owner) = old_owner.filter(|_| moved) {
            self.update(owner, |entry| {
                entry.slices.retain(|other| *other != id);
                true
            });
        }
        if let Some((owner, slice)) = new_owner.zip(new) {
            self.update(owner, |entry| {
                if moved {
                    entry.slices.push(id.clone());
                }
                changed
            });
            self.slices.insert(id, slice);
        }
        changed
    }

    /// Edits a Service's entry, which exists only while it holds something.
    fn update(&mut self, id: Arc<str>, edit: impl FnOnce(&mut Entry) -> bool) -> bool {
        let mut slot = match self.services.entry(id) {
            indexmap::map::Entry::Occupied(slot) => slot,
            indexmap::map::Entry::Vacant(slot) => slot.insert_entry(Entry::default()),
        };
        let changed = edit(slot.get_mut());
        if changed {
            self.changed.insert(slot.key().clone());
        }
        if slot.get().spec.is_none() && slot.get().slices.is_empty() {
            slot.swap_remove();
        }
        changed
    }
}

impl Extend<Object> for Cluster {
    fn extend<I: IntoIterator<Item = Object>>(&mut self, objects: I) {
        objects.into_iter().for_each(|object| _ = self.put(object));
    }
}

/// Sets or removes an entry, and tells whether that changed it.
fn replace<T: PartialEq>(map: &mut BTreeMap<Arc<str>, T>, id: Arc<str>, value: Option<T>) -> bool {
    let changed = map.remove(&id) != value;
    map.extend(value.map(|value| (id, value)));
    changed
}
