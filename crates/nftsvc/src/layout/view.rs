//! The ways in which clients see a frontend.

use crate::plan::{Client, Masquerading, Pool, Route};

/// Within a view, the masquerade depends on the client alone. Each view has its own maps of
/// endpoints. So a packet that chose its view before a commit cannot get an endpoint that the commit
/// meant for another view: it finds none, and is tried again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum View {
    ClusterIp,
    /// Any other frontend, under a Cluster policy.
    External,
    /// Under a Local policy, for pods and the node.
    Inside,
    /// Under a Local policy, for everybody else.
    Outside,
}

impl View {
    pub const ALL: [Self; 4] = [Self::ClusterIp, Self::External, Self::Inside, Self::Outside];

    pub fn for_client(masquerading: Masquerading, client: Client) -> Self {
        match (masquerading, client) {
            (Masquerading::AllButPods, _) => Self::ClusterIp,
            (Masquerading::All, _) => Self::External,
            (Masquerading::OnlyNode, Client::Pod | Client::Node) => Self::Inside,
            (Masquerading::OnlyNode, Client::Other) => Self::Outside,
        }
    }

    /// The view of a route's first pool.
    pub fn of(route: &Route) -> Self {
        Self::for_client(route.terms.masquerading, Client::Node)
    }

    pub fn pools(route: &Route) -> impl Iterator<Item = (Self, &Pool)> {
        std::iter::zip([Self::of(route), Self::Outside], route.pools())
    }

    /// The name of this view's copy of a map or a chain.
    pub fn name(self, name: &str) -> String {
        let prefix = ["", "external-", "inside-", "outside-"][self as usize];
        format!("{prefix}{name}")
    }
}
