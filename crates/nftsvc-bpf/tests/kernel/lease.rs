//! Programs that nobody keeps up to date stand aside.

use std::time::Duration;

use nftsvc_bpf::SocketLb;
use testkit::cgroup;

use crate::rig::*;

#[test]
fn the_programs_lapse_with_the_lease_until_the_next_commit() {
    cgroup::test(|cgroup| {
        let rig = Rig::new();
        let status = || {
            let status = nftsvc_bpf::status(&config()).unwrap().unwrap();
            (status.has_lapsed(), status.frontends().len())
        };
        let mut proxy = Proxy::serving(cgroup, SocketLb::options(), web([1]));
        proxy.configure(config().lease(Duration::from_secs(3600)));
        rig.expect(WEB, By::Bpf, &[1]);
        assert_eq!(status(), (false, 2));

        proxy.configure(config().lease(Duration::from_secs(1)));
        let early = rig.connect(WEB[0]);
        drop(proxy);
        std::thread::sleep(Duration::from_millis(1100));
        rig.expect(WEB, By::Nftables, &[1]);
        assert_eq!(status(), (true, 0));
        assert_eq!(early.client.peer_addr().unwrap().to_string(), WEB[0]);

        // Neither opening nor a renewal proves anything of the maps. A commit does.
        let mut proxy = Proxy::open(cgroup, SocketLb::options());
        let mut leasing =
            nftsvc::Dataplane::open(config().lease(Duration::from_secs(3600))).unwrap();
        drop(leasing.commit().unwrap());
        assert!(proxy.socket_lb.renew_lease(&mut leasing).unwrap());
        rig.expect(WEB, By::Nftables, &[1]);
        proxy.serve([web([2])]);
        rig.expect(WEB, By::Bpf, &[2]);
        assert_eq!(status(), (false, 2));
    });
}
