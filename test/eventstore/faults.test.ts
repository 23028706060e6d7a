import { inspect } from "node:util";
import { describe, expect, it } from "vitest";
import { PermanentError } from "../../src/index.ts";
import { range, statsOf, until, untilSettled } from "../../src/testing/conformance/rig.ts";
import { eventStore } from "../../src/transports/eventstore/index.ts";
import { makeCertificates, opensslPath } from "../support/certificates.ts";
import { freePort } from "../support/programs.ts";
import { describeWith } from "../support/requires.ts";
import { Front } from "./front.ts";
import { ascending, byKey, GROUP, MODES, PULL, Scene, Stepped } from "./scene.ts";
import { json, NOT_FOUND } from "./stand-in/reply.ts";

describe.concurrent("a subscribed stream that is deleted for good", () => {
  const startOther = (scene: Scene) =>
    scene.rig.instance((bus) =>
      bus.group("other", { external: `${scene.stream}-b` }).on(Stepped, ({ n }) => scene.seen.push(n)),
    );

  it("stops only its own group, which can then be deleted", async () => {
    await using scene = await Scene.set();
    const other = await startOther(scene);
    const bus = await scene.start();
    await scene.writer.deleteStream(scene.stream, "hard");
    await until(async () => (await scene.info()).lastProcessedEventNumber > Number.MAX_SAFE_INTEGER);
    await until(() => /deleted for good/.test(bus.health().problems.join()));
    await bus.stop();
    await scene.write([1], "k", `${scene.stream}-b`);
    await scene.untilSeen(1);
    expect((await other.stats()).groups).toMatchObject([{ dead: 0 }, { dead: 0 }]);
    await other.deleteGroup(GROUP);
    expect(scene.rig.errors.filter(({ message }) => !/deleted for good/.test(message))).toEqual([]);
  });

  it("leaves a namespace that opens, if 0.1.0 stored the tombstone's number", async () => {
    await using scene = await Scene.set();
    await scene.define().setup();
    const stream = `lanebus-${scene.rig.namespace}.namespace`;
    const stored = async () => {
      const headers = { accept: "application/vnd.eventstore.atom+json" };
      const { body } = await scene.writer.call("GET", `/streams/${stream}/head/backward/1?embed=body`, headers);
      return JSON.parse(JSON.parse(String(body)).entries[0].data).value as string;
    };
    const value = (await stored()).replace('"start":0', '"start":9223372036854776000');
    await scene.writer.append(stream, [{ eventType: "lanebus.record", data: { value } }]);
    const other = await startOther(scene);
    expect((await other.stats()).groups.map(({ name }) => name)).toEqual([GROUP, "other"]);
    // So 0.1.0 can read it again too.
    expect(await stored()).toContain('"start":-1');
  });
});

describe.concurrent.each(MODES)("consuming %s", (_, mode) => {
  it.each([
    [401, "ACCESS_DENIED"],
    [503, "UNAVAILABLE"],
    [307, "BROKER_REFUSED"],
  ])("reports a spell of %i as %s, and then heals with nothing lost", async (status, code) => {
    await using scene = await Scene.set();
    const [front, elsewhere] = [await scene.front(), await scene.front()];
    const location = `${new URL(elsewhere.url).origin}/info`;
    let spoilt = false;
    const handler = ({ n }: { n: number }) => {
      if (!spoilt) front.intercept = () => ({ status, statusText: "No", headers: { location } });
      spoilt = true;
      scene.seen.push(n);
    };
    await scene.write([1, 2]);
    const bus = await scene.start(mode, handler, front.options);
    await scene.untilError(code, new RegExp(`with ${status}`));
    await until(() => !bus.health().ok);
    await scene.write([3]);
    front.intercept = () => undefined;
    await scene.untilSeen(3);
    await until(() => bus.health().ok);
    await untilSettled(bus, GROUP);
    expect(ascending([...new Set(scene.seen)])).toEqual([1, 2, 3]);
    expect(elsewhere.requests).toEqual([]);
    expect(inspect(scene.rig.errors, { depth: 9 })).not.toContain(new URL(scene.url).password);
  });

  it("does not take a proxy's spell of 404 for the deletion of a binary event", async () => {
    await using scene = await Scene.set();
    const front = await scene.front();
    front.intercept = (request) => {
      if (request !== `GET /streams/${scene.stream}/0`) return undefined;
      front.intercept = () => NOT_FOUND;
      return NOT_FOUND;
    };
    const bus = await scene.start(mode, undefined, front.options);
    await scene.writer.appendRaw(scene.stream, "Stepped", '{"key":"k","n":1}');
    await scene.untilError("BROKER_REFUSED", /with 404/);
    front.intercept = () => undefined;
    await scene.write([2]);
    await until(() => scene.seen.includes(2));
    await untilSettled(bus, GROUP);
    expect(scene.seen).toEqual([1, 2]);
  });

  it("requests none of the addresses in the server's answers", async () => {
    await using scene = await Scene.set();
    const [front, elsewhere] = [await scene.front(), await scene.front()];
    front.rewrite = (body) => body.replaceAll(new URL(scene.url).origin, new URL(elsewhere.url).origin);
    await scene.write([1, 2]);
    await scene.writer.appendRaw(scene.stream, "Stepped", '{"key":"k","n":3}');
    await untilSettled(await scene.start(mode, undefined, front.options), GROUP);
    expect(scene.seen).toEqual([1, 2, 3]);
    expect(elsewhere.requests).toEqual([]);
  });

  it("waits for a stream that does not exist yet, and goes on after a soft delete", async () => {
    await using scene = await Scene.set();
    const bus = await scene.start(mode);
    await scene.write([1]);
    await untilSettled(bus, GROUP);
    await scene.writer.deleteStream(scene.stream, "soft");
    await scene.write([2]);
    await scene.untilSeen(2);
    expect(scene.seen).toEqual([1, 2]);
    expect(scene.rig.errors).toEqual([]);
  });

  it("fails its health once the stream is deleted for good, and refuses to start", async () => {
    await using scene = await Scene.set();
    await scene.write([1]);
    const bus = await scene.start(mode);
    await untilSettled(bus, GROUP);
    await scene.writer.deleteStream(scene.stream, "hard");
    await until(() => /deleted for good/.test(bus.health().problems.join()));
    expect(await statsOf(bus, GROUP)).toMatchObject({ backlog: 0 });
    await expect(scene.start(mode)).rejects.toMatchObject({ code: "RESOURCE_LOST" });
  });

  it("reports events that are trimmed before it has read any, but not those from before it was made", async () => {
    await using scene = await Scene.set();
    await scene.define(mode).setup();
    await scene.write(range(5));
    await scene.writer.truncate(scene.stream, 3);
    const later = await scene.rig.instance((bus) =>
      bus.group("later", { ...mode, external: scene.stream, from: "beginning" }).on("*", () => {}),
    );
    await until(() => later.health().groups[0]?.handled === 2);
    expect(scene.rig.errors).toEqual([]);
    await scene.start(mode);
    await scene.untilSeen(2);
    expect(scene.seen).toEqual([3, 4]);
    await scene.untilError("RESOURCE_LOST", /Skipped 3 of the events/);
  });

  it("gets past a link whose target is gone, though it hangs a subscription's read", async () => {
    await using scene = await Scene.set();
    const target = `${scene.stream}-a`;
    await scene.write([1, 2], "k", target);
    await scene.writer.link(scene.stream, [`0@${target}`, `1@${target}`, `2@${target}`]);
    const bus = await scene.start({ ...mode, concurrency: 10 }, undefined, {
      messageTimeout: 1000,
      requestTimeout: 2000,
    });
    await scene.untilError("RESOURCE_LOST", new RegExp(`Skipped 1 .*"2@${target}"`));
    await scene.untilSeen(2);
    await untilSettled(bus, GROUP);
    expect(ascending(scene.seen)).toEqual([1, 2]);
    expect((await statsOf(bus, GROUP)).dead).toBe(0);
  });
});

it("does not take a proxy's 404 for the deletion of an event that the last reader left unfinished", async () => {
  await using scene = await Scene.set();
  await scene.write([1], "stuck");
  await scene.write([2]);
  const failing = ({ n }: { n: number }) => (n === 1 ? Promise.reject(new Error("not now")) : scene.seen.push(n));
  const first = await scene.start({ ...byKey, retry: { attempts: Infinity } }, failing);
  await scene.untilSeen(1);
  await first.stop();
  const front = await scene.front();
  let refused = 0;
  front.intercept = (request) =>
    request === `GET /streams/${scene.stream}/0/forward/1?embed=body` && refused++ === 0 ? NOT_FOUND : undefined;
  await untilSettled(await scene.start(byKey, undefined, front.options), GROUP);
  expect(refused).toBeGreaterThan(0);
  expect(scene.seen).toEqual([2, 1]);
});

describe.concurrent("a read that the server answers with 408", () => {
  it("is followed by reads of one event", async () => {
    await using scene = await Scene.set();
    const front = await scene.front();
    const timedOut = { status: 408, statusText: "Server was unable to handle request in time" };
    front.intercept = (request) => (PULL.test(request) && !request.includes("/1?") ? timedOut : undefined);
    await scene.write(range(5));
    await untilSettled(await scene.start({ concurrency: 10 }, undefined, front.options), GROUP);
    expect(scene.seen).toEqual(range(5));
  });
});

it("refuses a URL object, whose password would go to the server in EVENT_STORE_URL", () => {
  expect(() => eventStore(new URL("http://admin:s3cret@127.0.0.1:1") as never)).toThrow(/Pass url\.href/);
});

describe.concurrent("start()", () => {
  it("fails with the cause if the password is wrong", async () => {
    await using scene = await Scene.set();
    const error = await scene.start({}, undefined, { password: "wr0ng-s3cret" }).catch((thrown) => thrown);
    expect(error).toMatchObject({ code: "ACCESS_DENIED", message: expect.stringContaining("401") });
    expect(inspect(error, { depth: 9, showHidden: true })).not.toMatch(/wr0ng-s3cret|Basic /);
  });

  it("fails with the cause if nothing listens, or something else does", async () => {
    await using scene = await Scene.set();
    const front = await scene.front();
    const refused = scene.start({}, undefined, { url: `http://127.0.0.1:${await freePort()}` });
    await expect(refused).rejects.toMatchObject({ code: "UNAVAILABLE", message: /ECONNREFUSED/ });
    for (const reply of [NOT_FOUND, { status: 200, statusText: "OK", body: "<html>" }, json({ hello: 1 })]) {
      front.intercept = () => reply;
      await expect(scene.start({}, undefined, front.options)).rejects.toThrow(/an Event Store's HTTP port/);
    }
  });
});

describe.concurrent("a server with AtomPub off", () => {
  async function withoutAtomPub(scene: Scene) {
    const front = await scene.front();
    front.intercept = (request) => {
      if (request === "GET /info") return json({ esVersion: "21.10.1", features: { atomPub: false } });
      return request.includes(" /streams/") ? NOT_FOUND : undefined;
    };
    return front;
  }

  it("feeds a subscription, and parks what fails or cannot be read", async () => {
    await using scene = await Scene.set("21.10");
    const front = await withoutAtomPub(scene);
    await scene.write([1, 2]);
    await scene.writer.appendRaw(scene.stream, "Stepped", "binary");
    await scene.write([3]);
    const handler = ({ n }: { n: number }) => (n === 2 ? Promise.reject(new PermanentError("no")) : scene.seen.push(n));
    const bus = await scene.start({}, handler, front.options);
    await untilSettled(bus, GROUP);
    const parked = () => scene.writer.titles(`$persistentsubscription-${scene.stream}::${scene.subscription}-parked`);
    await until(async () => (await parked()).length === 2);
    expect(await parked()).toEqual([1, 2].map((number) => `${number}@${scene.stream}`));
    expect(scene.seen).toEqual([1, 3]);
    await scene.untilError("UNREADABLE", /--enable-atom-pub-over-http/);
    await expect(bus.deadLetters(GROUP).list()).rejects.toThrow(/--enable-atom-pub-over-http/);
    expect(front.requests.filter((request) => request.includes(" /streams/"))).toEqual([]);
  });

  it("starts a group from now, though it cannot tell where the stream ends", async () => {
    await using scene = await Scene.set("21.10");
    await scene.write([1]);
    await scene.start({ from: "now" }, undefined, (await withoutAtomPub(scene)).options);
    await scene.write([2]);
    await scene.untilSeen(1);
    expect(scene.seen).toEqual([2]);
  });

  it("says that the stream was deleted for good, and gives no handler its tombstone", async () => {
    await using scene = await Scene.set("21.10");
    const transport = eventStore((await withoutAtomPub(scene)).options);
    const start = () =>
      scene.rig.instance((bus) => bus.group(GROUP, { external: scene.stream }).on("*", () => scene.seen.push(0)), {
        transport,
      });
    const bus = await start();
    await scene.writer.deleteStream(scene.stream, "hard");
    await until(() => /deleted for good/.test(bus.health().problems.join()));
    expect([scene.seen, scene.rig.errors.length]).toEqual([[], 1]);
    await expect(start()).rejects.toMatchObject({ code: "RESOURCE_LOST" });
  });

  it("refuses a key, and names the flag", async () => {
    await using scene = await Scene.set("21.10");
    const started = scene.start(byKey, undefined, (await withoutAtomPub(scene)).options);
    await expect(started).rejects.toThrow(/"key".*--enable-atom-pub-over-http/);
  });
});

it("writes no stream with records: false", async () => {
  await using scene = await Scene.set();
  const front = await scene.front();
  await scene.writer.appendRaw(scene.stream, "Stepped", '{"key":"k","n":1}');
  const bus = await scene.start({}, undefined, { url: front.url, records: false });
  await untilSettled(bus, GROUP);
  await bus.stop();
  expect(scene.seen).toEqual([1]);
  expect(front.requests.filter((request) => request.startsWith("POST /streams/"))).toEqual([]);
});

describeWith("openssl", opensslPath, "TLS", () => {
  it("trusts the given authority, and by default no other", async () => {
    await using scene = await Scene.set();
    const certificates = makeCertificates();
    const [key, cert, ca] = ["server.key", "server.pem", "ca.pem"].map(certificates.read);
    certificates.remove();
    const front = scene.keep(await Front.before(scene.url, { key, cert }));
    await expect(scene.start({}, undefined, front.options)).rejects.toThrow(/certificate/);
    expect(front.requests).toEqual([]);
    await scene.write([1]);
    await untilSettled(await scene.start({}, undefined, { url: front.url, tls: { ca } }), GROUP);
    expect(scene.seen).toEqual([1]);
  });
});
