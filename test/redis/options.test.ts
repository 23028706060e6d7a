import { Redis } from "ioredis";
import { afterEach, expect, it, vi } from "vitest";
import { redis } from "../../src/transports/redis/index.ts";
import { resolveOptions } from "../../src/transports/redis/options.ts";

afterEach(() => void vi.unstubAllEnvs());

async function clientsOf(options: Parameters<typeof resolveOptions>[0]) {
  return (await resolveOptions(options).targets()).map((target) => target({ lazyConnect: true }).options);
}

it.each([
  ["redis://127.0.0.1", [{ host: "127.0.0.1", port: 6379, db: 0, tls: undefined }]],
  ["REDISS://app:p%40ss%2C@[::1]:7/3", [{ host: "::1", port: 7, db: 3, username: "app", password: "p@ss,", tls: {} }]],
  ["redis://:a,b@127.0.0.1:1,localhost:2", [1, 2].map((port) => ({ port, password: "a,b" }))],
  [
    "rediss://127.0.0.1:1,localhost/2?sentinel=main&sentinelPassword=s",
    [{ name: "main", db: 2, sentinelPassword: "s", sentinelTLS: {}, sentinels: [{ port: 1 }, { port: 26_379 }] }],
  ],
])("reads %s", async (url, clients) => {
  expect(await clientsOf(url)).toMatchObject(clients);
});

it("lets an option win over the URL, which is REDIS_URL by default", async () => {
  vi.stubEnv("REDIS_URL", "redis://a:b@127.0.0.1:1?volatile=true&replicas=2");
  expect(resolveOptions()).toMatchObject({ volatile: true, replicas: 2, server: { address: "127.0.0.1", port: 1 } });
  expect(resolveOptions({ volatile: false, replicas: 0 })).toMatchObject({ volatile: false, replicas: 0 });
  expect(await clientsOf({ user: "c", password: "d" })).toMatchObject([{ username: "c", password: "d" }]);
});

it.each([
  "127.0.0.1:6379",
  "http://me:secret@127.0.0.1",
  "redis://",
  "redis://me:secret@",
  "redis://me:secret/x@127.0.0.1",
  "redis://me:1?secret@127.0.0.1",
  "redis://me:1#secret@127.0.0.1",
  "redis://me:secret@127.0.0.1:99999",
  "redis://me:secret@127.0.0.1,",
  "redis://me:secret@127.0.0.1/zero",
  "redis://me:secret@127.0.0.1?volatile=yes",
  "redis://me:secret@127.0.0.1?volatil=true",
])("refuses %s without quoting it", (url) => {
  expect(() => redis(url)).toThrow(/^The Redis URL is not valid(?!.*secret)/);
});

it("refuses options that contradict each other, and no address at all", () => {
  vi.stubEnv("REDIS_URL", undefined);
  const client = new Redis(1, "127.0.0.1", { lazyConnect: true });
  expect(() => redis()).toThrow("has no address");
  expect(() => redis({ client, password: "x" })).toThrow(`a client or "password"`);
  expect(() => redis(client as never)).toThrow("redis({ client })");
  expect(() => redis({ client: {} as never })).toThrow("ioredis");
});
