apiVersion: v2
name: nftsvc
description: A replacement for kube-proxy on nftables
version: 0.1.0
appVersion: 0.1.0
