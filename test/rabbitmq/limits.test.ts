import { execFileSync } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { connect } from "amqplib";
import { afterAll, describe, expect, it, onTestFinished } from "vitest";
import { type Bus, defineEvent, type LanebusError, PermanentError } from "../../src/index.ts";
import { sleep } from "../../src/support/time.ts";
import { History } from "../../src/testing/conformance/history.ts";
import {
  Keyed,
  keysNamed,
  Loose,
  publishSteps,
  range,
  type Step,
  until,
  untilBalanced,
  untilSettled,
} from "../../src/testing/conformance/rig.ts";
import { type RabbitMQOptions, rabbitmq } from "../../src/transports/rabbitmq/index.ts";
import { blocksOf, read } from "../docs/pages.ts";
import { expectNoSkips, Stage } from "../scenarios/stage.ts";
import { freePort } from "../support/programs.ts";
import { brokerOn } from "../support/rabbitmq-broker.ts";
import { rabbitServerPath } from "../support/rabbitmq-server.ts";
import { scenariosOnRabbit } from "../support/rabbitmq-stage.ts";
import { describeWith } from "../support/requires.ts";

const CONSUMER_TIMEOUT = 6000;
const MAX_SIZE = 100_000;
const ONE = { partitions: 1 };

describeWith("rabbitmq-server", rabbitServerPath, "a RabbitMQ with tight limits", () => {
  const folder = mkdtempSync(join(tmpdir(), "lanebus-tls-"));
  const [cert, key] = [join(folder, "cert.pem"), join(folder, "key.pem")];
  let tlsPort: number;
  afterAll(() => rmSync(folder, { recursive: true }));

  const { scenario, server } = scenariosOnRabbit(async () => {
    const subject = ["-subj", "/CN=lanebus-test", "-addext", "subjectAltName=IP:127.0.0.1"];
    const request = ["req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", cert, ...subject];
    execFileSync("openssl", request, { stdio: "ignore" });
    tlsPort = await freePort();
    const config = [
      `consumer_timeout = ${CONSUMER_TIMEOUT}`,
      `max_message_size = ${MAX_SIZE}`,
      `listeners.ssl.default = 127.0.0.1:${tlsPort}`,
      `ssl_options.certfile = ${cert}`,
      `ssl_options.keyfile = ${key}`,
      "ssl_options.verify = verify_none",
    ];
    // The broker looks for overdue deliveries at each tick, which by default is a minute.
    // With one scheduler, RabbitMQ 4.3 often lets a delivery outlast the timeout.
    return { config: config.join("\n"), advanced: "{channel_tick_interval, 250}", schedulers: 2 };
  });

  async function refusalOf(stage: Stage, options: RabbitMQOptions) {
    const bus = stage.bus({ transport: rabbitmq({ url: server().url, ...options }) });
    const error = await bus.start().catch((thrown: LanebusError) => thrown);
    expect(`${error?.stack} ${(error?.cause as Error | undefined)?.stack}`).not.toContain("hunter2");
    return error;
  }

  describe("channel_max", () => {
    function withGroups(stage: Stage, count: number, history = new History()) {
      const bus = stage.bus({ ...ONE, transport: rabbitmq(`${server().url}?channelMax=16`) });
      const groups = range(count).map((number) => bus.group(`g${number}`).on(Keyed, (step) => history.run(step)));
      return { bus, groups };
    }

    scenario("fails the start of more groups than the connection has channels for", async (stage) => {
      await expect(withGroups(stage, 3).bus.start()).rejects.toMatchObject({
        code: "BROKER_REFUSED",
        message: expect.stringMatching(/needs 3 channels.*allows 16.*channel_max/),
      });
    });

    scenario("leaves room for the groups that it admits, through a pause", async (stage) => {
      const history = new History();
      const { bus, groups } = withGroups(stage, 2, history);
      await bus.start();
      await groups[0].pause();
      await groups[0].resume();
      await bus.publish(Keyed, { key: "a", n: 1 });
      await until(() => history.count === 2 && bus.health().ok);
    });

    scenario("lets requests take turns at the spare channels", async (stage) => {
      const { bus } = withGroups(stage, 2);
      await bus.start();
      const answers = await Promise.all(range(8).map(() => bus.stats()));
      for (const { groups } of answers) expect(groups).toMatchObject([{ instances: 1 }, { instances: 1 }]);
    });

    scenario("is named once every channel is taken, and no event is lost meanwhile", async (stage) => {
      const connection = await connect(`${server().url}?channelMax=16`, { noDelay: true });
      const history = new History();
      const define = (bus: Bus) => bus.group("g").on(Keyed, (step) => history.run(step));
      const bus = stage.bus({ ...ONE, transport: rabbitmq({ connection }) });
      const group = define(bus);
      await bus.start();
      await group.pause();
      await publishSteps(stage.bus(), ["k"], 5);
      const taken = await Promise.allSettled(range(16).map(() => connection.createChannel()));
      await expect(bus.stats()).rejects.toMatchObject({
        code: "UNAVAILABLE",
        message: expect.stringMatching(/All 16 channels.*channel_max/),
      });
      const resuming = group.resume();
      for (const channel of taken) if (channel.status === "fulfilled") await channel.value.close();
      await resuming;
      await until(() => history.count === 5 && bus.health().ok);
      history.assertExact(["k"], 5);
      await bus.stop();
      await connection.close();
    });
  });

  describe("consumer_timeout", () => {
    scenario("is reported when it strikes, and the group recovers in order", async (stage) => {
      const history = new History();
      const aborts: string[] = [];
      const bus = await stage.instance(
        (bus) =>
          bus.group("g", { concurrency: 1 }).on(Keyed, async (step, { signal }) => {
            if (step.n === 3 && aborts.length === 0) await sleep(600_000, signal);
            if (signal.aborted) aborts.push(signal.reason.code);
            else await history.run(step);
          }),
        ONE,
      );
      await publishSteps(bus, ["k"], 100);
      await until(() => history.steps.get("k")?.includes(100) && bus.health().ok);
      expectNoSkips(history.steps.get("k"), 100);
      expect(aborts).toEqual(["OWNERSHIP_LOST"]);
      expect(stage.errors).toMatchObject([{ message: expect.stringMatching(/consumer_timeout/) }]);
    });

    scenario("is reported when it strikes an unkeyed event too, and none is lost", async (stage) => {
      const handled = new Set<number>();
      const aborts: string[] = [];
      const bus = await stage.instance(
        (bus) =>
          bus.group("g", { concurrency: 1 }).on(Loose, async ({ n }, { signal }) => {
            if (n === 3 && aborts.length === 0) await sleep(600_000, signal);
            if (signal.aborted) aborts.push(signal.reason.code);
            else handled.add(n);
          }),
        ONE,
      );
      await publishSteps(bus, [""], 100, Loose);
      await until(() => handled.size === 100 && bus.health().ok);
      expect(aborts).toEqual(["OWNERSHIP_LOST"]);
      expect(stage.errors).toMatchObject([{ message: expect.stringMatching(/consumer_timeout/) }]);
    });

    scenario("never strikes a slow unkeyed backlog, once lanebus knows it", async (stage) => {
      const handled: number[] = [];
      const transport = rabbitmq({ url: server().url, consumerTimeout: CONSUMER_TIMEOUT });
      // Quick ones come first, so that the instance has taken slow ones ahead.
      const define = (bus: Bus) =>
        bus.group("g", { concurrency: 1 }).on(Loose, async ({ n }) => {
          if (n > 70) await sleep(CONSUMER_TIMEOUT / 20);
          handled.push(n);
        });
      const bus = await stage.instance(define, { ...ONE, transport });
      await publishSteps(bus, [""], 100, Loose);
      await until(() => handled.length >= 100);
      expect(handled.sort((a, b) => a - b)).toEqual(range(100, 1));
      expect(stage.errors).toEqual([]);
    });

    scenario("never strikes a slow backlog or a long retry, once lanebus knows it", async (stage) => {
      const history = new History();
      const attempts: number[] = [];
      const transport = rabbitmq({ url: server().url, consumerTimeout: CONSUMER_TIMEOUT });
      const retry = { delay: 10 * CONSUMER_TIMEOUT, maxDelay: 10 * CONSUMER_TIMEOUT };
      const define = (bus: Bus) =>
        bus.group("g", { concurrency: 1, retry }).on(Keyed, (step, { attempt }) =>
          history.run(step, async () => {
            if (step.key === "slow") return sleep(step.n <= 30 ? CONSUMER_TIMEOUT / 20 : 0);
            attempts.push(attempt);
            if (attempt < 4) throw new Error("Not yet");
          }),
        );
      const bus = await stage.instance(define, { ...ONE, transport });
      await Promise.all([publishSteps(bus, ["retried"], 1), publishSteps(bus, ["slow"], 100)]);
      await until(() => history.count >= 101);
      history.assertExact(["slow"], 100);
      expect(attempts).toEqual([1, 2, 3, 4]);
      expect(new Set(stage.codes())).toEqual(new Set(["HANDLER_FAILED"]));
    });

    scenario("bounds a group's timeout", async (stage) => {
      const start = stage.instance((bus) => bus.group("g", { timeout: 600_001 }).on(Keyed, () => {}));
      await expect(start).rejects.toMatchObject({ code: "UNSUPPORTED", message: expect.stringContaining("600000") });
    });
  });

  scenario("an event over max_message_size is refused with the limit, and no other is", async (stage) => {
    const Big = defineEvent<string>("big");
    const history = new History();
    const sizes: number[] = [];
    const define = (bus: Bus) =>
      bus
        .group("g")
        .on(Keyed, (step) => history.run(step))
        .on(Big, (text) => sizes.push(text.length));
    await stage.instance(define, ONE);
    const bus = stage.bus();
    const flowing = publishSteps(bus, keysNamed(5), 40);
    const texts = [
      "x".repeat(MAX_SIZE - 500),
      "x".repeat(MAX_SIZE - 50),
      "é".repeat(MAX_SIZE / 2),
      "x".repeat(900_000),
    ];
    const results = await Promise.allSettled(texts.map((text) => bus.publish(Big, text)));
    const reason = { code: "EVENT_TOO_LARGE", message: expect.stringMatching(/is \d+ bytes.*limit is 100000/) };
    expect(results).toMatchObject([{ status: "fulfilled" }, { reason }, { reason }, { reason }]);
    await flowing;
    await until(() => sizes.length > 0 && keysNamed(5).every((key) => history.steps.get(key)?.includes(40)));
    for (const key of keysNamed(5)) expectNoSkips(history.steps.get(key), 40);
    expect(new Set(sizes)).toEqual(new Set([MAX_SIZE - 500]));
  });

  scenario("a queue that a policy has capped refuses publishes by name, and keeps what it took", async (stage) => {
    const policy = JSON.stringify({ "max-length": 5, overflow: "reject-publish" });
    await server().ctl("set_policy", stage.namespace, `^lanebus/${stage.namespace}/g/shared`, policy);
    const seen: number[] = [];
    const bus = stage.bus({ ...ONE, publishTimeout: 8000 });
    bus.group("g").on(Loose, ({ n }) => seen.push(n));
    await bus.setup();
    let stored = 0;
    const fill = async () => {
      for (; stored < 100; stored++) await bus.publish(Loose, { key: "", n: stored });
    };
    await expect(fill()).rejects.toMatchObject({ code: "PUBLISH_TIMEOUT", message: expect.stringMatching(/is full/) });
    await bus.start();
    await until(() => seen.length >= stored);
    expect(seen).toEqual(expect.arrayContaining(range(stored)));
  });

  describe("logging in", () => {
    scenario("a wrong password, vhost or address fails the start, and shows no password", async (stage) => {
      const port = await freePort();
      expect(await refusalOf(stage, { user: "guest", password: "hunter2" })).toMatchObject({
        code: "ACCESS_DENIED",
        message: expect.stringMatching(/refused the login/),
      });
      expect(await refusalOf(stage, { vhost: "nowhere" })).toMatchObject({
        code: "ACCESS_DENIED",
        message: expect.stringMatching(/vhost "nowhere"/),
      });
      expect(await refusalOf(stage, { url: `amqp://me:hunter2@127.0.0.1:${port}` })).toMatchObject({
        code: "UNAVAILABLE",
        message: expect.stringContaining(`127.0.0.1:${port}`),
      });
      expect(await refusalOf(stage, { url: [`amqp://127.0.0.1:${port}`, server().url] })).toBeUndefined();
    });

    scenario("TLS works with the right authority, and fails without it", async (stage) => {
      const url = `amqps://127.0.0.1:${tlsPort}`;
      expect((await refusalOf(stage, { url }))?.message).toMatch(/self.signed/);
      const history = new History();
      const transport = rabbitmq({ url, tls: { ca: readFileSync(cert) } });
      const define = (bus: Bus) => bus.group("g").on(Keyed, (step) => history.run(step));
      await publishSteps(await stage.instance(define, { ...ONE, transport }), ["k"], 5);
      await until(() => history.count === 5);
      history.assertExact(["k"], 5);
    });

    scenario("in a vhost, the manual's permissions are enough, and fewer fail by name", async (stage) => {
      const [vhost, password] = ["shop/eu 1", "hunter2 /@#?%,"];
      const url = `amqp://orders:${encodeURIComponent(password)}@127.0.0.1:${server().port}/${encodeURIComponent(vhost)}`;
      const patterns = blocksOf("docs/rabbitmq.md", "sh").flatMap(({ code }) => code.match(/(?<=')\^[^']+/g) ?? []);
      await Promise.all([server().ctl("add_vhost", vhost), server().ctl("add_user", "orders", password)]);
      await server().ctl("set_permissions", "-p", vhost, "orders", ...patterns);
      expect(await refusalOf(stage, { url })).toMatchObject({
        code: "ACCESS_DENIED",
        message: expect.stringMatching(/permission/),
      });

      const seen = new Set<unknown>();
      let broken = true;
      const define = (bus: Bus) =>
        bus.group("g").on("*", (data) => {
          if ((data as Step).key === "buried" && broken) throw new PermanentError("Broken");
          seen.add((data as Step).key ?? (data as { id: string }).id);
        });
      const bus = await stage.instance(define, { namespace: "default", transport: rabbitmq(url) });
      await bus.publish(Keyed, { key: "delayed", n: 1 }, { delay: 50 });
      await bus.send("g", Loose, { key: "buried", n: 1 });
      await until(async () => (await bus.deadLetters("g").list()).length > 0);
      broken = false;
      await bus.deadLetters("g").replay("all");
      const [, exchange, routingKey] = /exchange `(\S+)` with the key `(\S+)`/.exec(read("docs/rabbitmq.md")) ?? [];
      const example = Buffer.from(blocksOf("docs/wire-format.md", "json")[0]?.code ?? "");
      await server().withChannel(async (channel) => channel.publish(`${exchange}`, `${routingKey}`, example), url);
      await until(() => seen.size === 3);
      await untilSettled(bus, "g");
      await bus.deleteGroup("g");
      expect(seen).toEqual(new Set(["delayed", "buried", "t1"]));
      expect(stage.codes()).not.toContain("ACCESS_DENIED");
    });

    scenario("a password that stops working is reported, and the bus heals once it works again", async (stage) => {
      const user = stage.namespace;
      const proxy = await stage.proxy();
      await server().ctl("add_user", user, "first");
      await server().ctl("set_permissions", user, ".*", ".*", ".*");
      const history = new History();
      const transport = rabbitmq({ url: proxy.url, user, password: "first" });
      const define = (bus: Bus) => bus.group("g").on(Keyed, (step) => history.run(step));
      const bus = await stage.instance(define, { ...ONE, transport, publishTimeout: 100_000 });
      await server().ctl("change_password", user, "second");
      proxy.cut();
      await until(
        () => stage.codes().includes("ACCESS_DENIED") && /refused the login/.test(`${bus.health().problems}`),
      );
      const waiting = publishSteps(bus, ["k"], 3);
      await server().ctl("change_password", user, "first");
      await waiting;
      await until(() => history.count === 3 && bus.health().ok);
      history.assertExact(["k"], 3);
    });
  });

  // An alarm would reach the other tests, so this one runs alone.
  it("instances start, share and hand over during an alarm, and a publish that waits it out is stored once", async () => {
    const stage = new Stage(brokerOn(server()));
    onTestFinished(() => stage[Symbol.asyncDispose]());
    const history = new History();
    const keys = keysNamed(10);
    const define = (bus: Bus) => bus.group("g").on(Keyed, (step) => history.run(step));
    const publisher = stage.bus({ partitions: 2, publishTimeout: 100_000 });
    define(publisher);
    await publisher.setup();
    await publishSteps(publisher, keys, 5);
    const clear = await stage.broker.raiseAlarm?.(stage.namespace);
    const waiting = Promise.all(keys.map((key) => publisher.publish(Keyed, { key, n: 6 })));
    await until(() => /alarm.*memory/.test(`${publisher.health().problems}`));
    const buses = await Promise.all([stage.instance(define), stage.instance(define)]);
    await untilBalanced(buses, 2);
    await until(() => history.count >= 50);
    await buses[0].stop();
    await untilBalanced([buses[1]], 2);
    await clear?.();
    await waiting;
    await publisher.publish(Keyed, { key: "last", n: 1 });
    await until(() => history.steps.has("last"));
    await untilSettled(publisher, "g");
    history.assertExact(keys, 6);
  });
});
