package main

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net"
	"net/http"
	"net/url"
)

// The types have only the fields that this program uses. GET /v1/openapi.json has them all.

type Service struct {
	ID    string `json:"id"`
	Ports []Port `json:"ports"`
}

type Port struct {
	Protocol  string     `json:"protocol"`
	Port      int        `json:"port"`
	Frontends []Frontend `json:"frontends"`
	Endpoints []Endpoint `json:"endpoints"`
}

type Frontend struct {
	Kind    string `json:"kind"`
	Address string `json:"address"`
}

type Endpoint struct {
	Address string `json:"address"`
	Port    int    `json:"port"`
}

// Problem is something that was wrong, and did not stop the rest.
type Problem struct {
	Kind, Service, Field, Cause string
}

type Route struct {
	Service   string
	Endpoints []Endpoint
}

// Event has all routes, at the start and after a repair, or else the changes of one commit.
type Event struct {
	Routes  []Route
	Changes []struct {
		Service string
		After   []Route
	}
}

// Refusal is an answer other than 200. Nothing was changed.
type Refusal struct {
	Status  int
	Message string `json:"error"`
}

func (r *Refusal) Error() string { return r.Message }

// Client calls `nftsvc serve`. Any number of goroutines may share it.
type Client struct{ http http.Client }

func NewClient(socket string) *Client {
	dial := func(ctx context.Context, _, _ string) (net.Conn, error) {
		return new(net.Dialer).DialContext(ctx, "unix", socket)
	}
	return &Client{http.Client{Transport: &http.Transport{DialContext: dial, MaxIdleConnsPerHost: 100}}}
}

// Put returns when the kernel has the Service.
func (c *Client) Put(ctx context.Context, service Service) ([]Problem, error) {
	var answer struct{ Problems []Problem }
	err := c.call(ctx, "PUT", "services/"+url.PathEscape(service.ID), service, &answer)
	return answer.Problems, err
}

func (c *Client) Get(ctx context.Context, id string) (service Service, err error) {
	err = c.call(ctx, "GET", "services/"+url.PathEscape(id), nil, &service)
	return service, err
}

func (c *Client) Delete(ctx context.Context, id string) error {
	return c.call(ctx, "DELETE", "services/"+url.PathEscape(id), nil, &struct{}{})
}

// Explain says in words what the kernel's rules do with a packet.
func (c *Client) Explain(ctx context.Context, from, to string) (string, error) {
	var answer struct{ Text string }
	err := c.call(ctx, "POST", "explain", map[string]string{"from": from, "to": to}, &answer)
	return answer.Text, err
}

// Follow returns a function that waits for the next event. Cancel the context to end the stream.
func (c *Client) Follow(ctx context.Context) (func() (Event, error), error) {
	body, err := c.open(ctx, "GET", "changes", nil)
	if err != nil {
		return nil, err
	}
	lines := json.NewDecoder(body)
	return func() (event Event, err error) {
		err = lines.Decode(&event)
		return event, err
	}, nil
}

func (c *Client) call(ctx context.Context, method, path string, question, answer any) error {
	body, err := c.open(ctx, method, path, question)
	if err != nil {
		return err
	}
	defer body.Close()
	return json.NewDecoder(body).Decode(answer)
}

func (c *Client) open(ctx context.Context, method, path string, question any) (io.ReadCloser, error) {
	var text bytes.Buffer
	if question != nil {
		if err := json.NewEncoder(&text).Encode(question); err != nil {
			return nil, err
		}
	}
	request, err := http.NewRequestWithContext(ctx, method, "http://nftsvc/v1/"+path, &text)
	if err != nil {
		return nil, err
	}
	response, err := c.http.Do(request)
	if err != nil {
		return nil, err
	}
	if response.StatusCode == http.StatusOK {
		return response.Body, nil
	}
	defer response.Body.Close()
	refusal := &Refusal{Status: response.StatusCode, Message: response.Status}
	_ = json.NewDecoder(response.Body).Decode(refusal)
	return nil, refusal
}
