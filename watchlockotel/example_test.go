package watchlockotel_test

import (
	"context"
	"fmt"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/watchlock/watchlock"
	"github.com/watchlock/watchlock/watchlockotel"
)

func Example() {
	// These stand in for your Redis and your exporter.
	server, err := miniredis.Run()
	if err != nil {
		panic(err)
	}
	defer server.Close()
	client := redis.NewClient(&redis.Options{Addr: server.Addr()})
	defer client.Close()
	spans := tracetest.NewSpanRecorder()
	otel.SetTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)))

	locks := watchlock.New(client, watchlock.WithObserver(watchlockotel.NewObserver()))

	mu := locks.Mutex("user:42", watchlock.WithName("user"))
	if err := mu.Do(context.Background(), func(context.Context) error { return nil }); err != nil {
		panic(err)
	}
	if err := locks.Close(); err != nil { // delivers the last events
		panic(err)
	}

	for _, span := range spans.Ended() {
		attributes := attribute.NewSet(span.Attributes()...)
		fmt.Println(span.Name(), attributes.Encoded(attribute.DefaultEncoder()))
	}
	// Output:
	// watchlock.acquire watchlock.key=user:42,watchlock.name=user,watchlock.outcome=acquired
	// watchlock.hold watchlock.key=user:42,watchlock.name=user,watchlock.outcome=released
}
