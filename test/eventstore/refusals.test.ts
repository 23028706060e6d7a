import { afterEach, describe, expect, it, vi } from "vitest";
import type { BusOptions, GroupOptions } from "../../src/index.ts";
import { untilSettled } from "../../src/testing/conformance/rig.ts";
import { type EventStoreOptions, eventStore } from "../../src/transports/eventstore/index.ts";
import { byKey, GROUP, Scene, Stepped } from "./scene.ts";

afterEach(() => void vi.unstubAllEnvs());

describe("eventStore()", () => {
  it("reads EVENT_STORE_URL, and throws without it", async () => {
    await using scene = await Scene.set();
    vi.stubEnv("EVENT_STORE_URL", scene.url);
    await scene.write([1]);
    await untilSettled(await scene.start({}, undefined, {}, { transport: eventStore() }), GROUP);
    expect(scene.seen).toEqual([1]);
    vi.stubEnv("EVENT_STORE_URL", "");
    expect(() => eventStore()).toThrow(/set EVENT_STORE_URL/);
  });

  const url = "http://127.0.0.1:1";
  it.each<[unknown, RegExp]>([
    ["esdb://admin:s3cret@127.0.0.1:1", /URL is not valid/],
    ["http://admin:12/s3cret@127.0.0.1:1", /URL is not valid/],
    ["http://admin:s3cret%@127.0.0.1:1", /URL is not valid/],
    [{ url, password: "s3cret" }, /needs a user/],
    [{ url, user: "admin", password: 73 }, /must be a string that is not empty\.$/],
    [{ url, tls: {} }, /needs an https/],
    [{ url, pollDelay: 5 }, /no option "pollDelay"/],
    [{ url, messageTimeout: 0 }, /messageTimeout/],
    [{ url, subscriptions: { g: 1 } }, /subscriptions/],
  ])("refuses %j", (options, message) => {
    const make = () => eventStore(options as EventStoreOptions);
    expect(make).toThrow(message);
    expect(make).not.toThrow(/s3cret/);
  });

  it("puts the URL's path before every request", async () => {
    await using scene = await Scene.set();
    const front = await scene.front();
    await scene.start({}, undefined, { url: `${front.url}/es/` }).catch(() => {});
    expect(front.requests).toEqual(["GET /es/info"]);
  });
});

describe("start()", () => {
  it.each<[GroupOptions, Partial<BusOptions>, string]>([
    [{ external: undefined }, {}, "UNSUPPORTED"],
    [{ external: undefined, broadcast: true }, {}, "UNSUPPORTED"],
    [{ external: "$all" }, {}, "UNSUPPORTED"],
    [{ external: "$idx-ce-ticket" }, {}, "UNSUPPORTED"],
    [{}, { retention: 1000 }, "UNSUPPORTED"],
    [{}, { partitions: 4 }, "UNSUPPORTED"],
    ...["a/b", "a\\b", "a?b", "a#b", "a%41", "..", "a\nb", "\ud800", "x::y"].map(
      (external): [GroupOptions, object, string] => [{ external }, {}, "INVALID_NAME"],
    ),
  ])("refuses %j %j", async (group, bus, code) => {
    await using scene = await Scene.set();
    await expect(scene.start(group, undefined, {}, bus)).rejects.toMatchObject({ code });
  });

  it.each<GroupOptions>([{ timeout: 10_001 }, { ack: "manual", ackWait: 10_001 }])(
    "refuses %j, which the subscription would cut short",
    async (group) => {
      await using scene = await Scene.set();
      await scene.subscribe();
      await expect(scene.start(group)).rejects.toThrow(/10001.*takes events back after 10000 ms/);
    },
  );

  it("refuses to give a group a key, or another stream", async () => {
    await using scene = await Scene.set();
    await scene.define().setup();
    for (const change of [byKey, { external: "other" }]) {
      await expect(scene.start(change)).rejects.toMatchObject({ code: "CONFLICT" });
    }
  });

  it("takes a stream whose name has spaces, signs and emoji", async () => {
    await using scene = await Scene.set();
    const external = `${scene.stream} é😀.+@*:`;
    await scene.write([1], "k", external);
    await untilSettled(await scene.start({ external }), GROUP);
    expect(scene.seen).toEqual([1]);
  });
});

it("refuses publish() and send()", async () => {
  await using scene = await Scene.set();
  const bus = await scene.start();
  const step = { key: "k", n: 1 };
  await expect(bus.publish(Stepped, step)).rejects.toMatchObject({ code: "UNSUPPORTED" });
  await expect(bus.send(GROUP, Stepped, step)).rejects.toMatchObject({ code: "UNSUPPORTED" });
});
