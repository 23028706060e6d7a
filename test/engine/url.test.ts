import { expect, it } from "vitest";
import { memory } from "../../src/index.ts";
import { eventStore } from "../../src/transports/eventstore/index.ts";
import { nats } from "../../src/transports/nats/index.ts";
import { postgres } from "../../src/transports/postgres/index.ts";
import { rabbitmq } from "../../src/transports/rabbitmq/index.ts";
import { redis } from "../../src/transports/redis/index.ts";
import { sqlite } from "../../src/transports/sqlite/index.ts";
import { fromUrl } from "../../src/url.ts";

const ALL = [nats, rabbitmq, postgres, redis, sqlite, eventStore];

it("picks among the given transports by scheme, and always knows memory", () => {
  const urls = ["nats://127.0.0.1:1", "POSTGRESQL://127.0.0.1:1/db", "memory://"];
  expect(urls.map((url) => fromUrl(url, [postgres, nats]).name)).toEqual(["NATS", "PostgreSQL", "memory"]);
});

it("takes a transport of the user's own", () => {
  const own = Object.assign((url: string) => ({ ...memory(), name: url }), { schemes: ["own"] });
  expect(fromUrl("own://here", [nats, own]).name).toBe("own://here");
});

it("names the schemes on offer, and not the URL's password", () => {
  expect(() => fromUrl("amqp://user:secret@127.0.0.1:1", [postgres])).toThrow(
    /^The URL for fromUrl\(\) begins with amqp:\/\/\. .* one of: memory:\/\/, postgres:\/\/, postgresql:\/\/$/,
  );
});

it("has the same schemes with no list as with every transport", () => {
  const offered = ["memory", ...ALL.flatMap(({ schemes }) => schemes)].map((each) => `${each}://`).join(", ");
  expect(() => fromUrl("")).toThrow(new RegExp(`one of: ${offered}$`));
});

it.each([[nats], [[nats("nats://127.0.0.1:1")]], [[memory]], [null]])("refuses a list that is none", (list) => {
  expect(() => fromUrl("memory://", list)).toThrow(/transports of fromUrl\(\) must be a list such as/);
});
