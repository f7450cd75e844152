package main

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strings"
	"time"

	"github.com/gomodule/redigo/redis"
)

type event struct {
	Type, Part, Text, Message string
	Seq                       int
}

func setting(name, usual string) string {
	if value := os.Getenv(name); value != "" {
		return value
	}
	return usual
}

var pool = &redis.Pool{MaxIdle: 2, Dial: func() (redis.Conn, error) {
	url := setting("INFERQ_REDIS", "redis://localhost:6379")
	return redis.DialURL(url, redis.DialReadTimeout(5*time.Second))
}}

func call(command string, arguments ...any) (any, error) {
	connection := pool.Get()
	defer connection.Close()
	return connection.Do(command, arguments...)
}

// read returns the events past seq. After a failure, the next read goes on from the same one.
func read(key string, seq int) (events []event) {
	reply, err := call("XREAD", "BLOCK", 1000, "STREAMS", key, fmt.Sprintf("0-%d", seq))
	if err != nil {
		log.Print(err)
		time.Sleep(500 * time.Millisecond)
	}
	if err != nil || reply == nil {
		return nil
	}
	// [[key, [[entry id, ["json", text]], ...]]]
	for _, entry := range reply.([]any)[0].([]any)[1].([]any) {
		var next event
		if err := json.Unmarshal(entry.([]any)[1].([]any)[1].([]byte), &next); err != nil {
			log.Fatal(err)
		}
		events = append(events, next)
	}
	return events
}

func main() {
	prefix, random := "inferq:{"+setting("INFERQ_QUEUE", "default")+"}:", make([]byte, 12)
	rand.Read(random)
	id := fmt.Sprintf("%x", random)
	message := map[string]string{"role": "user", "content": strings.Join(os.Args[1:], " ")}
	request, _ := json.Marshal(map[string]any{"id": id, "messages": []any{message}})
	if _, err := call("XADD", prefix+"requests", "*", "json", request); err != nil {
		log.Fatal(err)
	}

	interrupted := make(chan os.Signal, 1)
	signal.Notify(interrupted, os.Interrupt)
	go func() {
		<-interrupted
		call("SET", prefix+"cancel:"+id, 1, "EX", 86400)
		os.Exit(130)
	}()

	for seq := 0; ; {
		for _, next := range read(prefix+"events:"+id, seq) {
			seq = next.Seq
			switch {
			case next.Type == "token" && next.Part == "content":
				fmt.Print(next.Text)
			case next.Type == "done":
				fmt.Println()
				return
			case next.Type == "error":
				log.Fatal(next.Message)
			}
		}
	}
}
