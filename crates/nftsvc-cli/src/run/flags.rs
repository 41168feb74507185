//! kube-proxy's flags, each of which stands for a field of its configuration file.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, Result, ensure};
use clap::builder::BoolishValueParser;
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use nftsvc_kube::ProxyConfig;

use crate::output::Misuse;
use Form::{List, Switch, Value};

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Value,
    /// `--flag` or `--flag=false`.
    Switch,
    /// It may be repeated.
    List,
}

/// Name, form and field. `MODE` is the section that the mode reads, and no field means no effect.
const FLAGS: &[(&str, Form, &str)] = &[
    ("bind-address", Value, "bindAddress"),
    ("bind-address-hard-fail", Switch, "bindAddressHardFail"),
    ("cluster-cidr", Value, "clusterCIDR"),
    ("config-sync-period", Value, "configSyncPeriod"),
    ("conntrack-max-per-core", Value, "conntrack.maxPerCore"),
    ("conntrack-min", Value, "conntrack.min"),
    ("conntrack-tcp-be-liberal", Switch, "conntrack.tcpBeLiberal"),
    (
        "conntrack-tcp-timeout-close-wait",
        Value,
        "conntrack.tcpCloseWaitTimeout",
    ),
    (
        "conntrack-tcp-timeout-established",
        Value,
        "conntrack.tcpEstablishedTimeout",
    ),
    ("conntrack-udp-timeout", Value, "conntrack.udpTimeout"),
    (
        "conntrack-udp-timeout-stream",
        Value,
        "conntrack.udpStreamTimeout",
    ),
    ("detect-local-mode", Value, "detectLocalMode"),
    ("healthz-bind-address", Value, "healthzBindAddress"),
    ("healthz-port", Value, "the port of healthzBindAddress"),
    (
        "iptables-localhost-nodeports",
        Switch,
        "iptables.localhostNodePorts",
    ),
    ("iptables-masquerade-bit", Value, "iptables.masqueradeBit"),
    ("iptables-min-sync-period", Value, "MODE.minSyncPeriod"),
    ("iptables-sync-period", Value, "MODE.syncPeriod"),
    ("ipvs-min-sync-period", Value, "ipvs.minSyncPeriod"),
    ("ipvs-sync-period", Value, "ipvs.syncPeriod"),
    ("kube-api-burst", Value, "clientConnection.burst"),
    ("kube-api-qps", Value, "clientConnection.qps"),
    ("kubeconfig", Value, "clientConnection.kubeconfig"),
    ("masquerade-all", Switch, "MODE.masqueradeAll"),
    ("metrics-bind-address", Value, "metricsBindAddress"),
    ("metrics-port", Value, "the port of metricsBindAddress"),
    ("nodeport-addresses", List, "nodePortAddresses"),
    ("oom-score-adj", Value, "oomScoreAdj"),
    ("pod-bridge-interface", Value, "detectLocal.bridgeInterface"),
    (
        "pod-interface-name-prefix",
        Value,
        "detectLocal.interfaceNamePrefix",
    ),
    ("proxy-mode", Value, "mode"),
    ("boot-id-file", Value, ""),
    ("feature-gates", List, ""),
    ("ipvs-exclude-cidrs", List, ""),
    ("ipvs-scheduler", Value, ""),
    ("ipvs-strict-arp", Switch, ""),
    ("ipvs-tcp-timeout", Value, ""),
    ("ipvs-tcpfin-timeout", Value, ""),
    ("ipvs-udp-timeout", Value, ""),
    ("kube-api-content-type", Value, ""),
    ("log-flush-frequency", Value, ""),
    ("log-json-info-buffer-size", Value, ""),
    ("log-json-split-stream", Switch, ""),
    ("log-text-info-buffer-size", Value, ""),
    ("log-text-split-stream", Switch, ""),
    ("machine-id-file", Value, ""),
    ("profiling", Switch, ""),
    ("proxy-port-range", Value, ""),
    ("show-hidden-metrics-for-version", Value, ""),
    ("vmodule", List, ""),
    ("write-config-to", Value, ""),
];

/// The values that were given, by the flag's name and field.
#[derive(Clone, Debug)]
pub struct Flags(BTreeMap<(&'static str, &'static str), String>);

impl Flags {
    pub fn proxy_config(&self) -> Result<ProxyConfig> {
        let nftables = self.get("proxy-mode") == Some("nftables");
        let section = if nftables { "nftables" } else { "iptables" };
        let mut fields = BTreeMap::new();
        for (&(name, field), value) in &self.0 {
            if !field.is_empty() && !name.ends_with("-port") {
                fields.insert(field.replace("MODE", section), value.clone());
            }
        }
        for (server, default) in [("healthz", "0.0.0.0"), ("metrics", "127.0.0.1")] {
            let (address, port) = (
                self.get(&format!("{server}-bind-address")),
                format!("{server}-port"),
            );
            // A flag that is empty turns the server off, where a field that is empty does not.
            let address = match (address, self.get(&port)) {
                (Some(""), _) => "0.0.0.0:0".into(),
                (address, Some(number)) => match address.unwrap_or(default).parse::<IpAddr>() {
                    Ok(ip) => {
                        let number = number
                            .parse()
                            .with_context(|| format!("--{port} {number:?}"))?;
                        SocketAddr::new(ip, number).to_string()
                    }
                    Err(_) => continue,
                },
                _ => continue,
            };
            fields.insert(format!("{server}BindAddress"), address);
        }
        ProxyConfig::from_fields(fields).context("the flags")
    }

    /// It asks for a file and an exit, so to ignore it would start a proxy that nobody asked for.
    pub fn refuse_unsupported(&self) -> Result<()> {
        let text = "--write-config-to is not supported: use kube-proxy's, whose file we read";
        ensure!(
            self.get("write-config-to").is_none_or(str::is_empty),
            Misuse(text.into())
        );
        Ok(())
    }

    pub fn warn_of_unused(&self, config: &ProxyConfig, has_file: bool) {
        let named = |pointless| {
            let flags = self.0.keys();
            let flags = flags.filter(move |(_, field)| field.is_empty() == pointless);
            flags.map(|(name, _)| format!("--{name}"))
        };
        // Every generated file has these, so only another value than the default is a wish.
        let usual = ProxyConfig::default();
        let wishes = [
            ("clientConnection.qps", config.qps != usual.qps),
            ("clientConnection.burst", config.burst != usual.burst),
            (
                "configSyncPeriod",
                config.config_sync_period != usual.config_sync_period,
            ),
        ];
        let wishes = wishes.iter().filter(|(_, is_made)| *is_made);
        let pointless = named(true).chain(wishes.map(|(field, _)| field.to_string()));
        let replaced = named(false).filter(|_| has_file);
        for (cause, names) in [
            ("no effect here", Vec::from_iter(pointless)),
            (
                "ignored, as --config replaces them",
                Vec::from_iter(replaced),
            ),
        ] {
            if !names.is_empty() {
                tracing::warn!("{cause}: {}", names.join(", "));
            }
        }
    }

    fn get(&self, flag: &str) -> Option<&str> {
        self.0
            .iter()
            .find(|((name, _), _)| *name == flag)
            .map(|(_, value)| value.as_str())
    }
}

/// Makes a flag take a value as Go's do: `--flag` or `--flag=false`.
fn switch(arg: Arg) -> Arg {
    arg.action(ArgAction::Set)
        .value_parser(BoolishValueParser::new())
        .value_name("BOOL")
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .hide_possible_values(true)
}

/// Takes only the empty word.
pub fn nothing(word: &str) -> Result<(), &'static str> {
    word.is_empty().then_some(()).ok_or("run takes only flags")
}

/// Makes switches of the actions that we share with kube-proxy.
pub fn actions(arg: Arg) -> Arg {
    match arg.get_id().as_str() {
        "init_only" | "cleanup" => switch(arg).default_value("false").hide_default_value(true),
        _ => arg,
    }
}

impl Args for Flags {
    fn augment_args(command: Command) -> Command {
        command.args(FLAGS.iter().map(|&(name, form, field)| {
            let arg = Arg::new(name).long(name).help(field).hide(field.is_empty());
            let arg = arg
                .help_heading("kube-proxy's flags, and the fields of --config that they stand for");
            match form {
                Value => arg.value_name("VALUE").allow_negative_numbers(true),
                List => arg.value_name("LIST").action(ArgAction::Append),
                Switch => switch(arg),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = FLAGS.iter().filter_map(|&(name, form, field)| {
            let value = match form {
                Switch => matches.get_one::<bool>(name)?.to_string(),
                _ => Vec::from_iter(matches.get_many::<String>(name)?.cloned()).join(","),
            };
            Some(((name, field), value))
        });
        Ok(Self(given.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(line: &str) -> Result<ProxyConfig> {
        let matches =
            Flags::augment_args(Command::new("run")).try_get_matches_from(line.split(' '))?;
        Flags::from_arg_matches(&matches)?.proxy_config()
    }

    #[test]
    fn flags_mean_what_the_file_means() {
        let flags = "run --proxy-mode nftables --masquerade-all --iptables-sync-period=10s \
            --iptables-min-sync-period 2s --cluster-cidr=10.0.0.0/8 --oom-score-adj -5 \
            --nodeport-addresses 10.1.0.0/16 --nodeport-addresses=fd00::/8 --conntrack-min=7 \
            --conntrack-tcp-be-liberal=False --healthz-port 81 --metrics-bind-address= \
            --feature-gates=New=true --kubeconfig /k --ipvs-strict-arp";
        let file =
            b"{mode: nftables, clusterCIDR: 10.0.0.0/8, oomScoreAdj: -5, conntrack: {min: 7},
            nftables: {masqueradeAll: true, syncPeriod: 10s, minSyncPeriod: 2s},
            nodePortAddresses: [10.1.0.0/16, 'fd00::/8'], clientConnection: {kubeconfig: /k},
            healthzBindAddress: '0.0.0.0:81', metricsBindAddress: '0.0.0.0:0'}";
        assert_eq!(config(flags).unwrap(), ProxyConfig::read(file).unwrap());
    }

    #[test]
    fn every_flag_names_a_field_that_is_read() {
        for (name, _, field) in FLAGS.iter().filter(|(name, ..)| *name != "proxy-mode") {
            for mode in ["nftables", "iptables", "ipvs"] {
                if let Ok(config) = config(&format!("run --proxy-mode={mode} --{name}=1")) {
                    assert!(
                        !format!("{:?}", config.notices).contains("unknown"),
                        "{name}: {field}"
                    );
                }
            }
        }
    }

    #[test]
    fn an_invalid_value_is_refused_by_name() {
        let error = |line| format!("{:#}", config(line).unwrap_err());
        assert!(error("run --cluster-cidr=10.0.0.0/33").contains("clusterCIDR"));
        assert!(error("run --healthz-port=many").contains("--healthz-port"));
    }
}
