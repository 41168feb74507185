// A client of `nftsvc serve` on the standard library alone: go run . SOCKET ADDRESS
//
// It listens on ADDRESS, which this network namespace must have, and connects to itself through a
// Service at 10.96.0.99. client.go is the part to copy.
package main

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"time"
)

const frontend = "10.96.0.99"

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

// backend tells each client its name.
func backend(address, name string) Endpoint {
	listener := must(net.Listen("tcp", net.JoinHostPort(address, "0")))
	go func() {
		for {
			client := must(listener.Accept())
			fmt.Fprint(client, name)
			client.Close()
		}
	}()
	return Endpoint{address, listener.Addr().(*net.TCPAddr).Port}
}

func web(port int, endpoints ...Endpoint) Service {
	return Service{"go/web", []Port{{"tcp", port, []Frontend{{"clusterIP", frontend}}, endpoints}}}
}

func main() {
	if len(os.Args) != 3 {
		log.Fatal("usage: go run . SOCKET ADDRESS")
	}
	client, address := NewClient(os.Args[1]), os.Args[2]
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	next := must(client.Follow(ctx))
	fmt.Println("routes at the start:", len(must(next()).Routes))

	for _, name := range []string{"blue", "green"} {
		for _, problem := range must(client.Put(ctx, web(80, backend(address, name)))) {
			fmt.Printf("problem: %s: %s\n", problem.Field, problem.Cause)
		}
		connection := must(net.DialTimeout("tcp", frontend+":80", 5*time.Second))
		fmt.Printf("reached %s\n", must(io.ReadAll(connection)))
		connection.Close()
		for _, change := range must(next()).Changes {
			fmt.Println("changed:", change.Service)
		}
	}
	fmt.Println(must(client.Explain(ctx, address, frontend+":80")))

	_, err := client.Put(ctx, web(70000))
	fmt.Println("refused:", err)
	fmt.Println("still on port", must(client.Get(ctx, "go/web")).Ports[0].Port)
	if err := client.Delete(ctx, "go/web"); err != nil {
		log.Fatal(err)
	}
	_, err = client.Get(ctx, "go/web")
	fmt.Println("deleted:", err)
}
