import { setTimeout as sleep } from "node:timers/promises";
import { type Bus, createBus, defineEvent, LanebusError, memory, PermanentError, RetryableError } from "lanebus";
import { nats } from "lanebus/nats";
import { rabbitmq } from "lanebus/rabbitmq";
import { memoryStore } from "lanebus/testing";
import { createDashboard, type ServeOptions, serveDashboard, toNodeListener } from "lanebus/ui";
import type { BrowserContextOptions, Locator, Page } from "playwright-core";
import { expect, it, onTestFinished } from "vitest";
import { range, until, untilBalanced } from "../../src/testing/conformance/rig.ts";
import { startDemo } from "../demo/run-demo.ts";
import { NatsServer, natsServerPath } from "../support/nats-server.ts";
import { freePort } from "../support/programs.ts";
import { TcpProxy } from "../support/proxy.ts";
import { RabbitServer, rabbitServerPath } from "../support/rabbitmq-server.ts";
import { describeWith } from "../support/requires.ts";
import { chromiumPath } from "./chromium.ts";
import { click, follow, rows, see, useBrowser } from "./pages.ts";
import { listen, newBus, Ticket, watched, withDeadLetters } from "./support.ts";

const MARKUP = `<img src=x onerror=alert(1)></script><b>&amp;`;

describeWith("chromium", chromiumPath, "the dashboard in a browser", () => {
  const open = useBrowser();

  async function serve(bus: Bus, options: ServeOptions = {}) {
    const server = await serveDashboard(bus, { port: 0, ...options });
    onTestFinished(() => server.close());
    return server;
  }

  const show = async (bus: Bus, view: string, options?: BrowserContextOptions) =>
    open(`${(await serve(bus)).url}#/${view}`, options);

  it("shows a saga's key as text until it ends, and the schedules", async () => {
    await using bus = createBus({ transport: memory(), store: memoryStore() });
    bus.schedule("yearly", { cron: "0 0 1 1 *", timezone: "Europe/Berlin" }, Ticket, () => ({ id: "tick" }));
    bus
      .saga("checkout")
      .onTimer("unpaid", () => {})
      .on(Ticket, ({ note }, ctx) => {
        ctx.setTimer("unpaid", new Date("2099-01-01"));
        ctx.state = note;
      });
    await bus.start();
    await bus.publish(Ticket, { id: "t&1", note: MARKUP });
    const page = await show(bus, "overview");
    await follow(page, "Sagas");
    await see(page, /-12-31T23:00:00Z/);
    await page.getByLabel("Saga", { exact: true }).fill("checkout");
    await page.getByLabel("Exact key").fill("t&1");
    await click(page, "Look up");
    await see(page, MARKUP);
    await see(page, "2099-01-01T00:00:00Z");
    await page.getByLabel("Find a key").fill("t&1");
    await page.keyboard.press("Enter");
    for (const text of [MARKUP, "2099-01-01T00:00:00Z"])
      await see(page.getByRole("region", { name: "checkout" }), text);
    await page.goBack();
    await bus.publish(Ticket, { id: "t&1" });
    await see(page, "No state or timer");
  });

  it("shows a schedule's last tick, and marks one that nobody publishes", async () => {
    const store = memoryStore();
    const [last, next] = [Date.parse("2020-01-01"), Date.parse("2020-01-02")];
    const stored = { name: "nightly", cron: "0 0 * * *", timezone: "UTC", last, next, version: "1" };
    await store.session("default", false).schedules.write(stored, undefined, []);
    await using bus = createBus({ transport: memory(), store });
    const row = (await show(bus, "sagas")).getByRole("row").filter({ hasText: "nightly" });
    expect(await row.innerText()).toMatch(/Overdue.*2020-01-01T00:00:00Z\s+\d+ d ago\s+2020-01-02T00:00:00Z/s);
  });

  it("shows the groups and finds a key while the store is down", async () => {
    const [transport, session] = [memory(), memoryStore().session("default", false)];
    const refuse = () => Promise.reject(new LanebusError("UNAVAILABLE", "The database is down."));
    Object.assign(session.outbox, { stats: refuse });
    Object.assign(session.sagas, { load: refuse });
    await using bus = createBus({ transport, store: { session: () => session } });
    await withDeadLetters(1, newBus(transport));
    const page = await show(bus, "key?key=t0");
    await see(page.getByRole("region", { name: "orders" }), "sold out");
    await see(page, "Saga states could not be read. The database is down.");
    await see(page, /^Live$/);
  });

  it("plots the group that grows now, in one colour, and gives no rate for an instance's first reading", async () => {
    const { bus } = await withDeadLetters(1);
    const [model] = (await bus.stats()).groups;
    const page = await show(bus, "overview");
    await see(page, /^Live$/);
    const start = Date.now();
    const read = async (seconds: number, spiked: number, growing: number, id: string, handled: number) => {
      const reports = [{ ...model.reports[0], id, handled, failed: 0 }];
      const groups = range(7).map((n) => ({ ...model, name: `g${n}`, backlog: n < 6 ? spiked : growing, reports }));
      await page.route(/api=state/, (route) => route.fulfill({ json: { at: start + seconds * 1000, groups } }));
      await page.evaluate(() => document.dispatchEvent(new Event("visibilitychange")));
      await see(page.locator(".tile").first(), String(6 * spiked + growing));
      return page.locator(".tile").nth(1).innerText();
    };
    await read(10, 150, 0, "a", 0);
    expect(await read(20, 0, 40, "a", 100)).toMatch(/\s70\s+No failures/);
    expect(await read(30, 0, 80, "restarted", 5)).toMatch(/–\s+No reading/);
    const legendOf = (name: string) =>
      page
        .getByRole("region", { name })
        .getByRole("listitem")
        .evaluateAll((items) =>
          items.map(({ children: [mark, label] }) => `${label.textContent} ${mark.style.cssText}`),
        );
    expect((await legendOf("Backlog")).join()).toContain("g6 ");
    expect(await legendOf("Throughput")).toEqual(await legendOf("Backlog"));
  });

  async function failAndReplay(bus: Bus) {
    let broken = true;
    const handled: string[] = [];
    bus.group("orders").on(Ticket, ({ id }) => {
      if (broken) throw new PermanentError("card declined");
      handled.push(id);
    });
    await bus.start();
    const page = await show(bus, "dead");
    await see(page, "No dead letters");
    await bus.publish(Ticket, { id: "t1", note: "front row" });
    await see(page, "card declined");
    await click(page, "ticket.updated");
    await see(page.getByRole("dialog"), `"note": "front row"`);
    broken = false;
    await click(page.getByRole("dialog"), "Replay");
    await see(page, "Replayed 1 dead letter.");
    await see(page, "No dead letters");
    await until(() => handled.length > 0);
    expect(handled).toEqual(["t1"]);
    return page;
  }

  it("shows an event that fails, and replays it to success", () => failAndReplay(newBus()));

  describeWith("rabbitmq-server", rabbitServerPath, "on RabbitMQ", () => {
    it("says when the tail has missed events, until it is cleared", async () => {
      const server = await RabbitServer.launch();
      onTestFinished(() => server.dispose());
      const proxy = await TcpProxy.to(server);
      onTestFinished(() => proxy[Symbol.asyncDispose]());
      const bus = createBus({ transport: rabbitmq(proxy.url), partitions: 1, hooks: { onError() {} } });
      onTestFinished(() => bus.stop({ timeout: 0 }));
      const page = await show(bus, "tail");
      const notice = page.getByText("has missed what was published");
      await see(page, "Waiting for events");
      expect(await notice.count()).toBe(0);
      proxy.cut();
      await notice.waitFor();
      await bus.publish(Ticket, { id: "t1" });
      await rows(page, 1);
      expect(await notice.count()).toBe(1);
      await click(page, "Clear");
      await notice.waitFor({ state: "detached" });
    });
  });

  describeWith("nats-server", natsServerPath, "on NATS", () => {
    it("replays a dead letter, and says when the broker is away and when it is back", async () => {
      const server = await NatsServer.launch();
      onTestFinished(() => server.dispose());
      const bus = newBus(nats(server.url));
      const page = await failAndReplay(bus);
      await follow(page, "Live tail");
      await see(page, "Waiting for events");
      await server.stop("kill");
      await see(page, "Showing what was read at");
      await see(page, "Not listening");
      const published = bus.publish(Ticket, { id: "t2", note: "through the outage" });
      await server.start();
      await published;
      for (const text of [/^Live$/, /^Listening$/, "through the outage"]) await see(page, text);
    });
  });

  it("shows markup in a payload, key or error as text", async () => {
    const bus = newBus();
    bus.group("dead").on(Ticket, () => Promise.reject(new PermanentError(`error ${MARKUP}`)));
    bus.group("stuck").on(Ticket, () => Promise.reject(new RetryableError(`error ${MARKUP}`, { delay: 600_000 })));
    await bus.start();
    const page = await show(bus, "tail");
    const expectText = async (within: Page | Locator, ...labels: string[]) => {
      for (const label of labels) await see(within, `${label} ${MARKUP}`);
      expect(await page.locator("#app :is(img, script, b)").count()).toBe(0);
    };
    await see(page, "Waiting for events");
    await bus.publish(Ticket, { id: `key ${MARKUP}`, note: `data ${MARKUP}` }, { metadata: { by: `meta ${MARKUP}` } });
    await expectText(page, "key", "data");
    await follow(page, "Stuck keys");
    await expectText(page, "error", "key");
    await follow(page, "Dead letters");
    await click(page, "ticket.updated");
    await expectText(page.getByRole("dialog"), "error", "key", "data", "meta");
  });

  it("does not drop a letter that arrived while it asked", async () => {
    const bus = newBus();
    bus.group("orders", { retry: { attempts: 1 } }).on(Ticket, () => Promise.reject(new Error("sold out")));
    await bus.start();
    const dead = () => bus.deadLetters("orders").count();
    await bus.publish(Ticket, { id: "t1" });
    await until(dead);
    const page = await show(bus, "dead");
    await click(page, "Drop all");
    await see(page, "Drop all 1 dead letter?");
    await bus.publish(Ticket, { id: "t2" });
    await until(async () => (await dead()) === 2);
    await click(page, "Drop from orders");
    await see(page, "Dropped 1 dead letter.");
    expect(await bus.deadLetters("orders").list()).toMatchObject([{ event: { key: "t2" } }]);
  });

  it("drops only the matches that it asked about", async () => {
    const bus = newBus();
    bus.group("orders", { parkKeys: false }).on(Ticket, ({ note }) => Promise.reject(new PermanentError(String(note))));
    await bus.start();
    const dead = () => bus.deadLetters("orders").count();
    const add = async (note: string, total: number) => {
      await bus.publish(Ticket, { id: "t1", note });
      await until(async () => (await dead()) === total);
    };
    await add("declined", 1);
    const page = await show(bus, "dead?group=orders&error=declined");
    await click(page, "Drop matches");
    await see(page, "Drop 1 matching dead letter?");
    await add("declined", 2);
    await click(page, "Drop from orders");
    await see(page, "Dropped 1 dead letter.");
    expect(await bus.deadLetters("orders").list()).toMatchObject([{ id: "2" }]);
  });

  it("pages and searches dead letters, and asks before it drops or replays in bulk", async () => {
    const { bus, dead, handled } = await withDeadLetters(60);
    const page = await show(bus, "dead");
    await rows(page, 50);
    await click(page, "Newer");
    await rows(page, 10);
    await page.getByLabel("Error contains").pressSequentially("DECLINED");
    // What is being typed outlasts a refresh of the figures.
    for (const _ of range(2)) await page.waitForResponse(/api=state/);
    await page.keyboard.press("Enter");
    await rows(page, 30);

    await click(page, "Drop matches");
    await see(page, "Drop 30 matching dead letters?");
    await click(page, "Cancel");
    await page.getByLabel("Select letter").first().check();
    await click(page, "Drop selected");
    expect(await dead()).toBe(60);
    await click(page, "Drop from orders");
    await rows(page, 29);
    await click(page, "Replay matches");
    await click(page, "Replay from orders");
    await see(page, "No dead letter matches");
    await until(() => handled.length === 29);
    expect(handled.filter((id) => Number(id.slice(1)) % 2 === 0)).toEqual([]);
    expect(await dead()).toBe(30);

    await page.goBack();
    await see(page, "sold out");
    expect(await page.getByLabel("Error contains").inputValue()).toBe("");
  });

  /** Tickets t1 and t2 are parked at their first events, with 3 and 1 behind. One more letter has no key. */
  async function withParkedKeys(bus = newBus()) {
    const handled: string[] = [];
    let broken = true;
    bus.group("idle").on("other", () => {});
    bus
      .group("orders")
      .on(Ticket, ({ id, note }) =>
        broken ? Promise.reject(new PermanentError("sold out")) : handled.push(`${id}${note}`),
      )
      .on("unkeyed", () => Promise.reject(new PermanentError("no key")));
    await bus.start();
    for (const [id, notes] of Object.entries({ t1: "abcd", t2: "ab" }))
      for (const note of notes) await bus.publish(Ticket, { id, note });
    await bus.publish(defineEvent("unkeyed"), {});
    await until(async () => (await bus.stats()).groups.some(({ dead, parked }) => dead === 3 && parked.events === 4));
    broken = false;
    return { bus, handled };
  }

  it("shows parked keys at once, leads to their letters, and frees them", async () => {
    const { bus, handled } = await withParkedKeys();
    const page = await show(bus, "overview");
    const row = (text: string) => page.getByRole("row").filter({ hasText: text });
    expect(await row("orders").innerText()).toMatch(/Parked keys.*2 · 4 behind$/s);
    expect(await row("idle").innerText()).toContain("Consuming");
    await page.getByRole("link", { name: "Parked keys 2 4 events behind" }).click();
    await see(row("t1"), "Parked · 3 behind");
    await rows(page, 2);
    await page.getByLabel("Parked keys only").uncheck();
    await see(row("unkeyed"), "Not parked");
    await page.getByLabel("Parked keys only").check();
    await rows(page, 2);
    await bus.publish(Ticket, { id: "t1", note: "e" });
    await see(row("t1"), "Parked · 4 behind");

    await click(page, "Replay matches");
    await see(page.getByRole("dialog"), "This frees 2 parked keys, with 5 events behind them.");
    await click(page, "Cancel");
    await row("t2").getByRole("checkbox").check();
    await click(page, "Drop selected");
    await see(page.getByRole("dialog"), "This frees 1 parked key, with 1 event behind it.");
    await click(page, "Drop from orders");
    await see(page, "Dropped 1 dead letter. That frees 1 parked key, with 1 event behind it.");
    await until(() => handled.length === 1);
    await click(row("t1"), "ticket.updated");
    await see(page.getByRole("dialog"), "Its key is parked, with 4 events behind it.");
    await click(page.getByRole("dialog"), "Replay");
    await see(page, "Replayed 1 dead letter. That frees 1 parked key, with 4 events behind it.");
    await see(page, "No key is parked");
    await until(() => handled.length === 6);
    expect(handled).toEqual(["t2b", "t1a", "t1b", "t1c", "t1d", "t1e"]);
  });

  it("does not call a group with parked keys clear, even when their letters have been replayed", async () => {
    const transport = memory();
    const { bus } = await withParkedKeys(newBus(transport));
    const page = await show(newBus(transport), "group?name=orders");
    await see(page, "2 parked keys, with 4 events behind them.");
    await follow(page, "Stuck keys");
    await see(page, "No other key is stuck");
    await page.getByRole("link", { name: "orders" }).click();
    await rows(page, 2);
    await bus.stop();
    await click(page, "Replay matches");
    await click(page, "Replay from orders");
    await see(page, "Still 2 parked keys, with 4 events behind them");
    await see(page, "No instance is running.");
  });

  it("does not offer another group's letters for a group that is not there", async () => {
    const page = await show((await withDeadLetters(1)).bus, "dead?group=ordres");
    await see(page, `There is no group "ordres"`);
    expect(await page.getByRole("button", { name: /Drop/ }).count()).toBe(0);
  });

  it("works by keyboard alone", async () => {
    const { bus, handled } = await withDeadLetters(1);
    const page = await show(bus, "overview");
    const focused = () => page.evaluate(() => document.activeElement?.textContent?.trim());
    const enter = async (text: RegExp) => {
      await until(async () => text.test((await focused()) ?? "") || page.keyboard.press("Tab"));
      await page.keyboard.press("Enter");
    };
    await enter(/^Dead letters1$/);
    await enter(/^ticket\.updated$/);
    await page.getByRole("dialog").waitFor();
    await page.keyboard.press("Escape");
    await page.locator("dialog").waitFor({ state: "detached" });
    expect(await focused()).toBe("ticket.updated");
    await page.keyboard.press("Enter");
    await enter(/^Replay$/);
    await until(() => handled.length === 1);
  });

  it("shows a group's throughput, who owns which partitions, and which keys are stuck and why", async () => {
    const Venue = defineEvent<number>("venue.updated", { key: () => "arena", version: (version) => version });
    const transport = memory();
    const buses = ["blue", "green"].map((service) => newBus(transport, service));
    for (const bus of buses) {
      bus
        .group("orders")
        .on(
          Ticket,
          ({ id }) => id === "locked" && Promise.reject(new RetryableError("row is locked", { delay: 600_000 })),
        )
        .on(Venue, () => {}, { currentVersion: () => 1, firstVersion: 1, gapTimeout: 600_000 });
      await bus.start();
    }
    await untilBalanced(buses);
    const [blue] = buses;
    await Promise.all([blue.publish(Venue, 3), ...range(3).map(() => blue.publish(Ticket, { id: "locked" }))]);
    const page = await show(newBus(transport), "overview");
    await page.getByRole("link", { name: "orders" }).click();

    const owned = page.getByRole("row").filter({ hasText: "blue" }).getByRole("listitem");
    await owned.first().waitFor();
    expect((await owned.allTextContents()).map(Number)).toEqual(blue.health().groups[0].partitions);
    await see(page, "Version 2 has not arrived");
    const locked = page.getByRole("row").filter({ hasText: "row is locked" });
    expect(await locked.innerText()).toMatch(/^locked.*Retrying.*1 failed attempt.*\s2$/s);
    await until(async () => {
      await Promise.all([blue.publish(Ticket, { id: "fine" }), sleep(20)]);
      return /Handled\s+[\d.]*[1-9]/.test(await page.getByRole("region", { name: "Throughput" }).innerText());
    });
    expect(await page.locator("canvas").count()).toBe(2);
  });

  it("tails a pattern, and stops the tail on a pause and when the tab closes", async () => {
    const real = newBus();
    const { bus, seen } = watched(real);
    const page = await show(bus, "tail?pattern=ticket.*");
    await see(page, "Waiting for events");
    await real.publish(defineEvent("order.placed"), {});
    await real.publish(Ticket, { id: "t1" });
    await see(page, "t1");
    await rows(page, 1);
    await click(page, "Pause");
    await until(() => seen.openTails === 0);
    await click(page, "Resume");
    await see(page, /^Listening$/);
    expect(seen.openTails).toBe(1);
    await page.close();
    await until(() => seen.openTails === 0);
  });

  it("says that a tail has missed events after giving way to another tab, and not after a pause", async () => {
    const { bus, seen } = watched(newBus());
    const page = await show(bus, "tail");
    const notice = page.getByText("has missed what was published");
    await see(page, "Waiting for events");
    await click(page, "Pause");
    await until(() => seen.openTails === 0);
    await click(page, "Resume");
    await see(page, /^Listening$/);
    expect(await notice.count()).toBe(0);
    await page.evaluate(() => {
      Object.defineProperty(document, "hidden", { value: true, configurable: true });
      new BroadcastChannel("lanebus-tail").postMessage("started");
    });
    await until(() => seen.openTails === 0);
    await page.evaluate(() => {
      Reflect.deleteProperty(document, "hidden");
      document.dispatchEvent(new Event("visibilitychange"));
    });
    await notice.waitFor();
  });

  it.each(["/admin/event-bus", "/admin/event-bus/"])("works when mounted at %s", async (path) => {
    const { bus, handled } = await withDeadLetters(1);
    const dashboard = toNodeListener(createDashboard(bus, { authorize: () => true }));
    const page = await open(`${await listen(dashboard)}${path}#/dead`);
    await page.getByLabel("Select this page").check();
    await click(page, "Replay selected");
    await until(() => handled.length === 1);
  });

  it("offers no change when it is read-only, behind a token", async () => {
    const token = "0123456789abcdef";
    const { url } = await serve((await withDeadLetters(1)).bus, { readOnly: true, token });
    const page = await open(`${url}#/dead`, { httpCredentials: { username: "me", password: token } });
    await see(page, "Read-only");
    const refused = await open(url, { httpCredentials: { username: "me", password: "wrong" } });
    await see(refused.getByRole("paragraph"), /^The token is missing or wrong/);
    await click(page, "ticket.updated");
    await see(page.getByRole("dialog"), "sold out");
    expect(
      await page
        .locator("button, input[type=checkbox]")
        .filter({ hasText: /Replay|Drop/ })
        .count(),
    ).toBe(0);
  });

  it("says when there is no group, when the broker is away, and when its server is", async () => {
    const { bus, seen } = watched(newBus());
    seen.failure = new LanebusError("UNAVAILABLE", "The broker is away.");
    const port = await freePort();
    const server = await serve(bus, { port });
    const page = await open(server.url);
    await see(page, "The broker is away.");
    seen.failure = undefined;
    await see(page, "No groups yet");
    await server.close();
    await see(page, "The dashboard's server is not answering.");
    await serve(bus, { port });
    await see(page, /^Live$/);
  });

  it("follows the system's theme, and remembers another", async () => {
    const page = await show(newBus(), "overview", { colorScheme: "dark" });
    const brightness = () =>
      page.evaluate(() => Number(/\d+/.exec(getComputedStyle(document.documentElement).backgroundColor)?.[0]));
    expect(await brightness()).toBeLessThan(50);
    await click(page, "Use the light theme");
    await page.reload();
    await page.getByLabel("Use the dark theme").waitFor();
    expect(await brightness()).toBeGreaterThan(200);
  });

  it("shows the demo's traffic in every view, within a phone's width, until Ctrl-C", async () => {
    const demo = startDemo("--ui", "--port", "0");
    const url = () => /http:\S+/.exec(demo.output())?.[0] ?? "";
    await until(url, demo.output);
    const page = await open(url(), { viewport: { width: 360, height: 700 } });
    const views = {
      overview: "payments",
      "group?name=orders": "pid",
      stuck: "failed attempt",
      dead: "Error contains",
      "dead?group=orders&parked=true": "Parked ·",
      tail: "ticket.updated",
      routing: "payment.captured",
    };
    for (const [view, text] of Object.entries(views)) {
      await page.goto(`${url()}#/${view}`);
      await page.getByText(text).or(page.getByLabel(text)).first().waitFor();
      expect(await page.evaluate(() => document.documentElement.scrollWidth), view).toBeLessThanOrEqual(360);
    }
    demo.child.kill("SIGINT");
    expect((await demo.ended).code, demo.output()).toBe(0);
  });
});
