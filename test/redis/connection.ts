import { Redis } from "ioredis";
import { expect, it } from "vitest";
import { PermanentError, type Transport } from "../../src/index.ts";
import { Keyed, Loose, Rig, until, untilDead, untilParked } from "../../src/testing/conformance/rig.ts";
import { redis } from "../../src/transports/redis/index.ts";
import { fromUrl } from "../../src/url.ts";
import { read } from "../docs/pages.ts";
import { makeCertificates } from "../support/certificates.ts";
import { freePort } from "../support/programs.ts";
import { RedisServer } from "../support/redis-server.ts";

/** Uses each kind of key and script. */
async function expectWorks(transport: Transport) {
  await using rig = new Rig(transport);
  const heard: number[] = [];
  const bus = await rig.consumer("step.*", {}, ({ n }) =>
    n === 1 ? Promise.reject(new PermanentError("No")) : heard.push(n),
  );
  await Promise.all([1, 2].map((n) => bus.publish(Keyed, { key: "k", n })));
  await bus.publish(Loose, { key: "k", n: 3 }, { delay: 1 });
  await Promise.all([untilDead(bus, "g", 1), untilParked(bus, "g", { keys: 1, events: 1 })]);
  await bus.deadLetters("g").drop("all");
  await until(() => heard.length === 2);
  await bus.stop();
  await rig.bus().deleteNamespace();
  expect([heard.sort(), rig.errors.filter((error) => Object(error).code !== "HANDLER_FAILED")]).toEqual([[2, 3], []]);
}

async function refusalOf(transport: Transport) {
  await using rig = new Rig(transport);
  return await rig.consumer(Keyed, {}, () => {}).catch((error) => `${error.code} ${error.message}`);
}

export function connectionCases() {
  it("refuses a server that evicts or forgets, names the setting, and creates nothing", async () => {
    await using server = await RedisServer.launch(["appendonly no"]);
    expect(await refusalOf(redis(server.url))).toMatch(/^BROKER_REFUSED .*Set appendonly yes.*\?volatile=true/);
    await server.call("CONFIG", "SET", "maxmemory-policy", "allkeys-lru");
    const volatile = fromUrl(`${server.url}?volatile=true`);
    expect(await refusalOf(volatile)).toMatch(/^BROKER_REFUSED .*allkeys-lru.*Set maxmemory-policy noeviction/);
    expect(await server.call("DBSIZE")).toBe(0);
    await server.call("CONFIG", "SET", "maxmemory-policy", "volatile-lru");
    await expectWorks(volatile);
  });

  it("has no key that a volatile policy could evict, and clears old senders away itself", async () => {
    await using server = await RedisServer.launch();
    await using rig = new Rig(redis(server.url));
    const publish = () => rig.bus().publish(Keyed, { key: "a", n: 1 });
    await publish();
    expect(await server.call("INFO", "keyspace")).toMatch(/expires=0/);
    const [senders = ""] = await server.call<string[]>("KEYS", "*:senders");
    await server.call("HSET", senders, "old:0", `2 ${Date.now() - 660_000}`, "recent:0", `2 ${Date.now() - 540_000}`);
    await publish();
    const slots = await server.call<string[]>("HKEYS", senders);
    expect([slots.length, slots.includes("recent:0")]).toEqual([3, true]);
  });

  it("reports a wrong setting that it finds at a reconnect, and goes on", async () => {
    await using server = await RedisServer.launch();
    await using rig = new Rig(redis(server.url));
    const heard: number[] = [];
    const bus = await rig.consumer(Keyed, {}, ({ n }) => heard.push(n));
    await server.call("CONFIG", "SET", "maxmemory-policy", "allkeys-lru");
    await server.call("CLIENT", "KILL", "TYPE", "normal");
    await until(() => rig.errors.some((error) => /allkeys-lru/.test(Object(error).message)));
    await bus.publish(Keyed, { key: "a", n: 1 });
    await until(() => heard.length > 0);
  });

  it("works for a user with the rights that the manual lists, and says which login or right is wrong", async () => {
    await using server = await RedisServer.launch();
    const rules = (/ACL SETUSER (.*?)\n```/s.exec(read("docs/redis.md"))?.[1] ?? "").split(/\s+/);
    const urlOf = (login: string, rest = "") => redis(server.url.replace("//", `//${login}@`) + rest);
    await server.call("ACL", "SETUSER", ...rules);
    await expectWorks(urlOf("app:secret", "/2"));
    expect(await refusalOf(urlOf("app:hunter2"))).toMatch(/^ACCESS_DENIED (?!.*hunter2).*WRONGPASS/);
    expect(await refusalOf(urlOf("app:secret", "/99"))).toMatch(/^BROKER_REFUSED .*DB index/);
    for (const lack of ["resetchannels", "resetkeys", "-hset"]) {
      await server.call("ACL", "SETUSER", ...rules, lack);
      expect(await refusalOf(urlOf("app:secret")), lack).toMatch(/^ACCESS_DENIED/);
    }
    await server.call("ACL", "SETUSER", "default", "off");
    expect(await refusalOf(redis(server.url))).toMatch(/^ACCESS_DENIED .*NOAUTH/);
  });

  it("speaks TLS, and checks the certificate", async ({ onTestFinished }) => {
    const [{ path, read, remove }, port] = [makeCertificates(), await freePort()];
    onTestFinished(remove);
    const files = { "cert-file": "server.pem", "key-file": "server.key", "ca-cert-file": "ca.pem" };
    const config = Object.entries(files).map(([name, file]) => `tls-${name} ${path(file)}`);
    await using _ = await RedisServer.launch([`tls-port ${port}`, ...config]);
    const url = `rediss://127.0.0.1:${port}`;
    await expectWorks(redis({ url, tls: { ca: read("ca.pem"), cert: read("client.pem"), key: read("client.key") } }));
    expect(await refusalOf(redis(url))).toMatch(/^UNAVAILABLE .*certificate/);
  });

  it("takes the settings and key prefix of your own client, and leaves it open", async ({ onTestFinished }) => {
    await using server = await RedisServer.launch();
    await server.call("ACL", "SETUSER", "app", "on", ">secret", "~my*", "&my*", "+@all");
    const client = new Redis(server.port, "127.0.0.1", { username: "app", password: "secret", keyPrefix: "my[1]:" });
    onTestFinished(() => client.disconnect());
    await expectWorks(redis({ client }));
    expect([await client.ping(), await server.call("DBSIZE")]).toEqual(["PONG", 0]);
    client.disconnect();
  });
}
