import { randomUUID } from "node:crypto";
import { setTimeout as sleep } from "node:timers/promises";
import { createClient } from "redis";

const prefix = `inferq:{${process.env.INFERQ_QUEUE ?? "default"}}:`;
const id = randomUUID();
const redis = createClient({ url: process.env.INFERQ_REDIS ?? "redis://localhost:6379" });
// The client reconnects by itself.
await redis.on("error", (error) => console.error(`redis: ${error.message}`)).connect();

const messages = [{ role: "user", content: process.argv.slice(2).join(" ") }];
await redis.xAdd(`${prefix}requests`, "*", { json: JSON.stringify({ id, messages }) });
process.once("SIGINT", async () => {
  await redis.set(`${prefix}cancel:${id}`, "1", { expiration: { type: "EX", value: 86400 } });
  process.exit(130);
});

async function* events() {
  let position = "0";
  for (;;) {
    // After a failure, the next read goes on from the same event.
    const reply = await redis
      .xRead({ key: `${prefix}events:${id}`, id: position }, { BLOCK: 1000 })
      .catch(() => sleep(500));
    for (const entry of reply?.[0].messages ?? []) {
      position = entry.id;
      yield JSON.parse(entry.message.json);
    }
  }
}

for await (const event of events()) {
  if (event.type === "token" && event.part === "content") process.stdout.write(event.text);
  if (event.type === "done") console.log();
  if (event.type === "error") {
    console.error(event.message);
    process.exitCode = 1;
  }
  if (event.type === "done" || event.type === "error") break;
}
await redis.close();
