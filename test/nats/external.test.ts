import { RetentionPolicy, type StreamConfig } from "@nats-io/jetstream";
import { headers, MsgHdrsImpl } from "@nats-io/transport-node";
import { expect } from "vitest";
import { type Bus, type GroupOptions, PermanentError } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import { History } from "../../src/testing/conformance/history.ts";
import { keysNamed, range, type Step, statsOf, until, untilSettled } from "../../src/testing/conformance/rig.ts";
import type { NatsMessage } from "../../src/transports/nats/index.ts";
import { BODIES, DATA, expectSameReadings } from "../scenarios/readings.ts";
import { expectParkingOnSource } from "../scenarios/source-parking.ts";
import { expectNoSkips, type Stage, scenariosOn } from "../scenarios/stage.ts";
import { launchNats, withClient } from "../support/nats-broker.ts";
import { natsServerPath } from "../support/nats-server.ts";
import { describeWith } from "../support/requires.ts";

const MAX_PAYLOAD = 1024 * 1024;

/** A stream that other software owns. */
async function foreignStream({ broker: { url }, namespace: name }: Stage, config: Partial<StreamConfig> = {}) {
  const create = () => withClient(url, (jsm) => jsm.streams.add({ name, subjects: [`${name}.>`], ...config }));
  const write = (subject: string, bodies: (string | Uint8Array)[], values?: Record<string, string>) =>
    withClient(url, async (jsm) => {
      const sent = values && headers();
      for (const [header, value] of Object.entries(values ?? {})) sent?.set(header, value);
      for (const body of bodies) await jsm.jetstream().publish(`${name}.${subject}`, body, { headers: sent });
    });
  const writeSteps = (keys: string[], numbers: number[]) =>
    write(
      "step",
      numbers.flatMap((n) => keys.map((key) => JSON.stringify({ key, n }))),
    );
  await create();
  return { name, external: `${name}.>`, create, write, writeSteps };
}

const byKey: GroupOptions = { key: ({ data }) => (data as Step).key };

describeWith("nats-server", natsServerPath, "external groups on NATS", () => {
  const scenario = scenariosOn(launchNats, "concurrent");

  for (const [how, options] of Object.entries({ "with a key": byKey, "without one": {} })) {
    scenario(`a reset moves a group ${how} in its source`, async (stage) => {
      const { external, writeSteps } = await foreignStream(stage);
      const seen: number[] = [];
      const bus = stage.bus();
      bus.group("g", { external, ...options }).on("*", (step) => seen.push((step as Step).n));
      await bus.setup();
      await writeSteps(["a"], [1, 2]);
      await sleep(300);
      const from = new Date();
      await writeSteps(["a"], [3]);
      expect((await bus.stats()).groups[0]?.age).toBeGreaterThan(100);
      expect(await bus.resetGroup("g", { from })).toMatchObject({ repeat: 0, skip: 2 });
      await bus.start();
      await untilSettled(bus, "g");
      expect(await bus.resetGroup("g", { from: "beginning" })).toMatchObject({ repeat: 3, skip: 0 });
      await until(() => seen.length >= 4);
      expect(seen).toEqual([3, 1, 2, 3]);
    });
  }

  scenario("a key is parked, and a failing one holds up no other", async (stage) => {
    const { name, external, write } = await foreignStream(stage);
    const writeSteps = (steps: Step[]) =>
      write(
        "step",
        steps.map((step) => JSON.stringify(step)),
      );
    const raw = await expectParkingOnSource((define) => stage.instance(define), { external }, writeSteps);
    expect(raw).toMatchObject({ subject: `${name}.step`, seq: 3 });
  });

  scenario("JSON is the data, other bodies are bytes, and the subject is the type", async (stage) => {
    const { name, external, write } = await foreignStream(stage);
    await write("early", ["1"]);
    const seen: unknown[] = [];
    const bus = await stage.instance((bus) =>
      bus.group("g", { external }).on("*", (data, { type, metadata, raw }) => {
        seen.push([type, data, metadata, (raw as NatsMessage).seq]);
      }),
    );
    await write("paid", ['{"sum":5}'], { Tenant: "acme" });
    await write("scan", [Buffer.from([0xff, 0])]);
    await until(() => seen.length >= 2);
    await untilSettled(bus, "g");
    expect(seen).toEqual([
      [`${name}.paid`, { sum: 5 }, { Tenant: "acme" }, 2],
      [`${name}.scan`, Buffer.from([0xff, 0]), {}, 3],
    ]);
  });

  scenario("a message reads the same by default, through raw, in the dead letters and on a replay", async (stage) => {
    const { name, external } = await foreignStream(stage);
    const tags = headers();
    for (const tag of ["a, b", "c"]) tags.append("Tag", tag);
    await withClient(stage.broker.url, async (jsm) => {
      for (const body of BODIES)
        await jsm.jetstream().publish(`${name}.a`, body, body === BODIES[0] ? { headers: tags } : {});
    });
    const attempt = (read: () => unknown) => {
      try {
        return read();
      } catch {
        return "throws";
      }
    };
    const firsts = await expectSameReadings(
      (define) => stage.instance(define),
      { external, from: "beginning" },
      ({ raw }) => {
        const { data, headers, seq, json, string } = raw as NatsMessage;
        return { seq, text: String(data), tags: headers?.values("Tag"), json: attempt(json), string: attempt(string) };
      },
    );
    const looks = firsts.map(({ look }) => look);
    expect(looks.map(({ json }) => json)).toEqual(DATA.map((data) => (Buffer.isBuffer(data) ? "throws" : data)));
    expect(looks.slice(3).map(({ string }) => string)).toEqual(["throws", "plain", ""]);
    expect(looks.slice(0, 2).map(({ tags }) => tags)).toEqual([["a, b", "c"], undefined]);
  });

  scenario("an empty id, from a header or from decode, gives way to the message's next identity", async (stage) => {
    const { name, external, write } = await foreignStream(stage);
    const ids: string[] = [];
    await stage.instance((bus) =>
      bus.group("g", { external, decode: () => ({ id: "" }) }).on("*", (_, { id }) => ids.push(id)),
    );
    await write("paid", ["1", "2"], { "Nats-Msg-Id": "" });
    await write("paid", ["3"], { "Nats-Msg-Id": "three" });
    await until(() => ids.length >= 3);
    expect(ids).toEqual([`${name}:1`, `${name}:2`, "three"]);
  });

  for (const [kind, options] of Object.entries({ "with a key": byKey, "with no key": {} })) {
    scenario(`headers that the client refuses reach the handler, on a replay too (${kind})`, async (stage) => {
      const { name, external, writeSteps } = await foreignStream(stage);
      const odd = { "Trace Id": "7", Größe: "9", Note: "a\nb", Tenant: "acme" };
      await withClient(stage.broker.url, (jsm) =>
        jsm.jetstream().publish(`${name}.step`, '{"key":"k","n":1}', { headers: MsgHdrsImpl.fromRecord(odd as never) }),
      );
      await writeSteps(["k"], [2]);
      const seen: unknown[] = [];
      const bus = await stage.instance((bus) =>
        bus.group("g", { external, from: "beginning", concurrency: 1, ...options }).on("*", (_, { metadata, raw }) => {
          if (seen.push([metadata, (raw as NatsMessage).headers?.get("Trace Id")]) === 1)
            throw new PermanentError("No");
        }),
      );
      await until(async () => seen.length === (options === byKey ? 1 : 2) && (await statsOf(bus, "g")).dead === 1);
      await bus.deadLetters("g").replay("all");
      await until(() => seen.length === 3);
      const [first, second] = [
        [odd, "7"],
        [{}, undefined],
      ];
      expect(seen).toEqual(options === byKey ? [first, first, second] : [first, second, first]);
    });

    scenario(`batches fill, and a bad message takes no other with it (${kind})`, async (stage) => {
      const { external, writeSteps } = await foreignStream(stage);
      await writeSteps(["k"], range(30, 1));
      const calls: number[][] = [];
      const save = (steps: unknown[]) => {
        const numbers = (steps as Step[]).map(({ n }) => n);
        if (numbers.includes(17)) throw new PermanentError("bad");
        calls.push(numbers);
      };
      const bus = await stage.instance((bus) =>
        bus
          .group("g", { external, from: "beginning", parkKeys: false, ...options })
          .onBatch("*", save, { size: 10, wait: 1000 }),
      );
      await until(() => calls.flat().length >= 29);
      await untilSettled(bus, "g");
      const saved = options === byKey ? calls.flat() : calls.flat().sort((a, b) => a - b);
      expect([calls[0], saved]).toEqual([range(10, 1), range(30, 1).filter((n) => n !== 17)]);
      expect(await bus.deadLetters("g").list()).toMatchObject([{ event: { data: { n: 17 } }, attempts: 1 }]);
    });
  }

  scenario("with no key, instances share a work queue and empty it", async (stage) => {
    const { name, external, writeSteps } = await foreignStream(stage, { retention: RetentionPolicy.Workqueue });
    const seen: number[][] = [[], []];
    const idle = stage.bus();
    idle.group("g", { external }).on("*", () => {});
    await writeSteps(["k"], range(2));
    await idle.setup();
    expect((await statsOf(idle, "g")).backlog).toBe(2);
    for (const mine of seen) {
      await stage.instance((bus) =>
        bus.group("g", { external }).on("*", (step) => sleep(20).then(() => mine.push((step as Step).n))),
      );
    }
    await writeSteps(["k"], range(58, 2));
    await until(async () => (await withClient(stage.broker.url, (jsm) => jsm.streams.info(name))).state.messages === 0);
    expect(seen.flat().sort((a, b) => a - b)).toEqual(range(60));
    expect(Math.min(...seen.map(({ length }) => length))).toBeGreaterThan(0);
  });

  scenario(
    "with a key, one instance reads in lanes, and another takes over when it leaves or is cut off",
    async (stage) => {
      const { external, writeSteps } = await foreignStream(stage);
      const proxy = await stage.proxy();
      const keys = keysNamed(10);
      const history = new History();
      const readers: string[] = [];
      const join = (name: string, url?: string) =>
        stage.instance(
          (bus) =>
            bus.group("g", { external, from: "beginning", retry: { delay: 1 }, ...byKey }).on("*", (step, ctx) =>
              history.run(step as Step, async () => {
                if (readers.at(-1) !== name) readers.push(name);
                await sleep(5);
                if ((step as Step).n === 2 && ctx.attempt === 1) throw new Error("Flaky");
              }),
            ),
          { transport: stage.broker.transport(url) },
        );
      await writeSteps(keys, range(20, 1));
      const first = await join("first");
      await until(() => history.count >= 30);
      await join("second", proxy.url);
      await first.stop();
      await writeSteps(keys, range(10, 21));
      await until(() => history.count >= 300);
      history.assertExact(keys, 30);
      await join("third");
      proxy.swallow({ newOnesToo: true });
      await writeSteps(keys, range(10, 31));
      await until(() => keys.every((key) => history.steps.get(key)?.includes(40)));
      for (const key of keys) expectNoSkips(history.steps.get(key), 40);
      expect(readers).toEqual(["first", "second", "third"]);
    },
  );

  for (const [kind, options] of Object.entries({ "no key": {}, "a key": { key: () => "k" } })) {
    scenario(`with ${kind}, dead letters replay as they first came, however large`, async (stage) => {
      const { name, external, write } = await foreignStream(stage);
      const largest = Buffer.from(range(MAX_PAYLOAD).map((index) => index % 251));
      const seen: unknown[] = [];
      let broken = true;
      const decode = (raw: unknown) => {
        const { subject, data, headers } = raw as NatsMessage;
        if (broken && subject.endsWith("garbled")) throw new Error("No such format");
        return { type: "decoded", data: [subject, headers?.get("Tenant") || "", largest.equals(data) || data.length] };
      };
      const bus = await stage.instance((bus) => {
        bus.group("g", { external, decode, parkKeys: false, ...options }).on("decoded", (data) => {
          if (broken) throw new PermanentError("Broken");
          seen.push(data);
        });
        bus.group("bystander").on("*", (data) => seen.push(data));
      });
      const tenant = "t".repeat(30_000);
      await write("garbled", ["abc"], { Tenant: "acme" });
      await write("largest", [largest]);
      await write("wordy", ["{}"], { Tenant: tenant });
      const letters = bus.deadLetters("g");
      for (const round of [1, 2]) {
        await until(async () => bus.health().groups[0]?.dead === 3 * round && (await statsOf(bus, "g")).dead === 3);
        const listed = (await letters.list()).map(
          ({ reason, body }) => `${reason} ${largest.equals(body) || body.length}`,
        );
        expect(listed.sort()).toEqual(["failed 2", "failed true", "unreadable 3"]);
        broken = round === 1;
        expect(await letters.replay("all")).toBe(3);
      }
      await until(() => seen.length >= 3);
      await untilSettled(bus, "g");
      expect(seen.sort()).toEqual([
        [`${name}.garbled`, "acme", 3],
        [`${name}.largest`, "", true],
        [`${name}.wordy`, tenant, 2],
      ]);
      const dead = () => withClient(stage.broker.url, (jsm) => jsm.streams.info(`LANEBUS_DEAD_${stage.namespace}`));
      await until(async () => (await dead()).state.messages === 0);
    });

    scenario(`with ${kind}, a source that is deleted fails health, and its replacement is read`, async (stage) => {
      const { name, external, create, writeSteps } = await foreignStream(stage);
      const seen: number[] = [];
      const bus = await stage.instance((bus) =>
        bus.group("g", { external, ...options }).on("*", (step) => seen.push((step as Step).n)),
      );
      await writeSteps(["k"], range(5));
      await until(() => seen.length === 5);
      await untilSettled(bus, "g");
      await withClient(stage.broker.url, (jsm) => jsm.streams.delete(name));
      await until(() => !bus.health().ok && stage.errors.length > 0);
      await create();
      await writeSteps(["k"], range(3, 5));
      await until(() => seen.length >= 8 && bus.health().ok);
      expect(seen).toEqual(range(8));
    });
  }

  scenario("a source that cannot be read fails start, with the reason", async (stage) => {
    const { external } = await foreignStream(stage, { retention: RetentionPolicy.Workqueue });
    const start = (options: GroupOptions) => stage.instance((bus: Bus) => bus.group("g", options).on("*", () => {}));
    await expect(start({ external: "nowhere.>" })).rejects.toThrow(/No JetStream stream holds/);
    await expect(start({ external: "two words" })).rejects.toMatchObject({ code: "INVALID_NAME" });
    await expect(start({ external, ...byKey })).rejects.toThrow(/"limits" retention/);
  });
});
