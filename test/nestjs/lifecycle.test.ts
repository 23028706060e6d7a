import { Controller, Get, Global, Injectable, Logger, Module, Post } from "@nestjs/common";
import { NestFactory } from "@nestjs/core";
import { ExpressAdapter } from "@nestjs/platform-express";
import { HealthCheckService, TerminusModule } from "@nestjs/terminus";
import { expect, it, onTestFinished, vi } from "vitest";
import { createBus, LanebusError, memory, PermanentError } from "../../src/index.ts";
import { Group, InjectBus, LANEBUS, LanebusHealthIndicator, LanebusModule, On } from "../../src/nestjs/index.ts";
import { until } from "../../src/testing/conformance/rig.ts";
import { memoryStore } from "../../src/testing/index.ts";
import { Billed, gate, Placed, startApp } from "./app.ts";

const QUIET = { logger: false, abortOnError: false } as const;

function moduleOf(metadata) {
  @Module(metadata)
  class Some {}
  return Some;
}

async function serve(metadata) {
  const app = await NestFactory.create(moduleOf(metadata), new ExpressAdapter(), QUIET);
  await app.listen(0, "127.0.0.1");
  const url = await app.getUrl();
  return { app, ask: (method = "GET") => fetch(url, { method, headers: { connection: "close" } }) };
}

function groupNamed(name: string, handle = (_data, _ctx) => {}) {
  @Group(name)
  class Listener {
    @On(Placed)
    placed(data, ctx) {
      return handle(data, ctx);
    }
  }
  return Listener;
}

it("takes its options from a factory or a class, and logs through Nest", async () => {
  const logged = vi.spyOn(Logger.prototype, "error").mockImplementation(() => {});
  onTestFinished(() => logged.mockRestore());
  const Config = moduleOf({ providers: [{ provide: "name", useValue: "shop" }], exports: ["name"] });
  class Options {
    createLanebusOptions = () => ({ transport: memory(), service: "shop" });
  }
  const useFactory = async (service) => ({ transport: memory(), service });
  for (const how of [{ imports: [Config], inject: ["name"], useFactory }, { useClass: Options }]) {
    const Failing = groupNamed("orders", (_, { source }) => Promise.reject(new PermanentError(`no to ${source}`)));
    const root = moduleOf({ imports: [LanebusModule.forRootAsync(how)], providers: [Failing] });
    const app = await NestFactory.createApplicationContext(root, QUIET);
    logged.mockClear();
    await app.get(LANEBUS).publish(Placed, { id: "a" });
    await until(() => logged.mock.calls.length > 0);
    await app.close();
    expect(logged).toHaveBeenCalledWith(expect.stringMatching(/no to shop.*\n +at .*lifecycle\.test/s));
  }
});

it("handles nothing before every provider has started, and misses nothing that they publish meanwhile", async () => {
  const steps = [];
  @Injectable()
  class Seeder {
    @InjectBus() bus;

    async onModuleInit() {
      await this.bus.publish(Placed, { id: "seed" });
    }

    async onApplicationBootstrap() {
      await this.bus.settled();
      steps.push("started");
    }
  }
  const { bus } = await startApp({ providers: [Seeder, groupNamed("orders", ({ id }) => steps.push(id))] });
  await bus.settled();
  expect(steps).toEqual(["started", "seed"]);
});

it.each([
  [false, []],
  [["audit"], ["audit"]],
])("with consume: %j runs only %j, publishes, and is healthy", async (consume, running) => {
  const { app, bus, place } = await startApp({ providers: [groupNamed("orders"), groupNamed("audit")] }, { consume });
  await place("a");
  expect(bus.published()).toHaveLength(1);
  expect(bus.handled().map(({ group }) => group)).toEqual(running);
  expect(app.get(LanebusHealthIndicator).isHealthy("bus")).toEqual({ bus: { status: "up" } });
});

it("refuses wrong options, and a second configuration", async () => {
  const providers = [groupNamed("orders")];
  await expect(startApp({ providers }, { consume: ["order"] })).rejects.toThrow(`"order", but the groups are: orders.`);
  await expect(startApp({ providers }, { consume: "false" })).rejects.toThrow(`"consume" of LanebusModule must be`);
  await expect(startApp({ imports: [LanebusModule.forRoot({ transport: memory() })] })).rejects.toThrow("twice");
});

it("fails the application's start when the bus cannot start, and leaves the bus stopped", async () => {
  const transport = { name: "locked", open: () => Promise.reject(new LanebusError("ACCESS_DENIED", "Wrong password")) };
  const root = moduleOf({ imports: [LanebusModule.forRoot({ transport })], providers: [groupNamed("orders")] });
  const app = await NestFactory.create(root, new ExpressAdapter(), QUIET);
  await expect(app.init()).rejects.toMatchObject({ code: "ACCESS_DENIED" });
  expect(app.get(LANEBUS).health().problems).toEqual(["The bus was stopped."]);
});

it("starts and is ready with tolerateOutage, and handles its outbox once the broker is there", async () => {
  const [broker, store, handled] = [memory(), memoryStore(), []];
  let isUp = false;
  const open = (settings) => (isUp ? broker.open(settings) : Promise.reject(new LanebusError("UNAVAILABLE", "Down")));
  const root = moduleOf({
    imports: [LanebusModule.forRoot({ transport: { name: "flaky", open }, store, tolerateOutage: true })],
    providers: [groupNamed("orders", ({ id }) => handled.push(id))],
  });
  const app = await NestFactory.createApplicationContext(root, QUIET);
  onTestFinished(() => app.close());
  const bus = app.get(LANEBUS);
  expect(app.get(LanebusHealthIndicator).isHealthy("bus")).toEqual({ bus: { status: "up" } });
  await store.transaction((tx) => bus.publish(Placed, { id: "a" }, { tx }));
  isUp = true;
  await until(() => handled.length > 0 && bus.health().ok);
  expect(handled).toEqual(["a"]);
});

it.each(["global", "plain"])("lets handlers and requests finish before a %s module closes its pool", async (kind) => {
  const steps = [];
  const [handling, handler, asking, request] = [gate(), gate(), gate(), gate()];
  const transport = memory();
  @Injectable()
  class Pool {
    @InjectBus() bus;

    onModuleDestroy() {
      steps.push("destroyed");
    }

    beforeApplicationShutdown() {
      // The request goes on only once the server is closing.
      setTimeout(request.open, 20);
    }

    onApplicationShutdown() {
      steps.push(`closed: ${this.bus.health().problems}`);
    }
  }
  const Database = moduleOf({ providers: [Pool] });
  if (kind === "global") Global()(Database);
  @Controller()
  class Routes {
    @InjectBus() bus;

    @Post()
    async bill() {
      asking.open();
      await request.opened;
      await this.bus.publish(Billed, { id: "late" });
      steps.push("answered");
    }
  }
  const Slow = groupNamed("orders", async ({ id }) => {
    handling.open();
    await handler.opened;
    steps.push(`handled ${id}`);
  });
  const imports = [LanebusModule.forRoot({ transport }), Database];
  const { app, ask } = await serve({ imports, controllers: [Routes], providers: [Slow] });
  const bus = app.get(LANEBUS);
  await Promise.all([bus.publish(Placed, { id: "a" }), bus.publish(Placed, { id: "a" })]);
  const response = ask("POST");
  await Promise.all([handling.opened, asking.opened]);

  const closed = app.close();
  await until(() => !bus.health().ok);
  handler.open();
  await closed;

  expect((await response).status).toBe(201);
  expect(steps).toEqual(["handled a", "destroyed", "answered", "closed: The bus was stopped."]);
  await using next = createBus({ transport });
  expect((await next.stats()).groups).toMatchObject([{ name: "orders", backlog: 1 }]);
});

it("aborts a handler that outlasts stopTimeout", async () => {
  let signal: AbortSignal;
  const Hung = groupNamed("orders", (_, ctx) => {
    signal = ctx.signal;
    return new Promise((_, reject) => signal.addEventListener("abort", reject));
  });
  const root = moduleOf({
    imports: [LanebusModule.forRoot({ transport: memory(), stopTimeout: 20 })],
    providers: [Hung],
  });
  const app = await NestFactory.createApplicationContext(root, QUIET);
  await app.get(LANEBUS).publish(Placed, { id: "a" });
  await until(() => signal !== undefined);
  await app.close();
  expect(signal.reason).toMatchObject({ code: "BUS_STOPPED" });
});

it("answers Terminus", async () => {
  @Controller()
  class Ready {
    constructor(
      readonly health: HealthCheckService,
      readonly lanebus: LanebusHealthIndicator,
    ) {}

    @Get()
    check() {
      return this.health.check([() => this.lanebus.isHealthy("events")]);
    }
  }
  const imports = [LanebusModule.forRoot({ transport: memory() }), TerminusModule];
  const { app, ask } = await serve({ imports, controllers: [Ready], providers: [groupNamed("orders")] });
  onTestFinished(() => app.close());
  expect(await (await ask()).json()).toMatchObject({ status: "ok", info: { events: { status: "up" } } });
  await app.get(LANEBUS).stop();
  const down = await ask();
  expect(down.status).toBe(503);
  expect(await down.json()).toMatchObject({
    error: { events: { status: "down", problems: ["The bus was stopped."] } },
  });
});
