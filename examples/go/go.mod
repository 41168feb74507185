module example.com/nftsvc-client

go 1.19
