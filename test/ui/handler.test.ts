import { type Bus, defineEvent, LanebusError, PermanentError } from "lanebus";
import { createDashboard, type DashboardOptions } from "lanebus/ui";
import { describe, expect, it, vi } from "vitest";
import { range, until } from "../../src/testing/conformance/rig.ts";
import { newBus, Ticket, watched, withDeadLetters } from "./support.ts";

const ORIGIN = "http://ops.test";

/** Calls the handler directly: nothing here touches the network. */
function mount(bus: Bus, options: Partial<DashboardOptions> = {}) {
  const dashboard = createDashboard(bus, { authorize: () => true, ...options });
  const get = (query: string, init?: RequestInit) => dashboard(new Request(`${ORIGIN}/admin/bus?${query}`, init));
  const post = (query: string, headers: Record<string, string> = { origin: ORIGIN }) =>
    get(query, { method: "POST", headers });
  const read = async (query: string) => (await get(query)).json();
  return { get, post, read };
}

function batchesOf(response: Response) {
  const reader = (response.body as ReadableStream).getReader();
  const next = async () => {
    const { value } = await reader.read();
    return value && JSON.parse(Buffer.from(value).toString());
  };
  return { next, cancel: () => reader.cancel() };
}

describe("access", () => {
  it.each([
    [undefined, `needs an "authorize" function`],
    [{ readOnly: true }, `needs an "authorize" function`],
    [{ authorize: true }, "must be a function"],
    [{ authorize: () => true, readonly: true }, `no option "readonly"`],
    [{ authorize: () => true, origins: ["http://ops.test/bus"] }, "origins with no path"],
  ])("refuses the options %j", (options, message) => {
    expect(() => createDashboard(newBus(), options as never)).toThrow(message);
  });

  it.each([false, undefined, "false", 1, {}])("refuses everything when authorize gives %j", async (verdict) => {
    const { bus, dead } = await withDeadLetters(1);
    const { get, post } = mount(bus, { authorize: async () => verdict as never });
    const calls = ["", "api=state", "api=tail", "api=letters&group=orders"].map((query) => get(query));
    const responses = await Promise.all([...calls, post("api=drop&group=orders&asOf=20")]);
    expect(responses.map(({ status }) => status)).toEqual([403, 403, 403, 403, 403]);
    expect(await dead()).toBe(1);
  });

  it("sends the response that authorize gives, and passes on what it throws", async () => {
    const login = Response.redirect(`${ORIGIN}/login`);
    expect(await mount(newBus(), { authorize: () => login }).get("")).toBe(login);
    const authorize = () => Promise.reject(new Error("no session store"));
    await expect(mount(newBus(), { authorize }).get("")).rejects.toThrow("no session store");
  });

  it.each([{ readOnly: true }, { authorize: () => "read-only" as const }])("is read-only with %o", async (options) => {
    const { bus, dead } = await withDeadLetters(1);
    const { post, read } = mount(bus, options);
    expect(await read("api=state")).toMatchObject({ readOnly: true, groups: [{ name: "orders", dead: 1 }] });
    for (const action of ["replay", "drop"])
      expect((await post(`api=${action}&group=orders&asOf=20`)).status).toBe(403);
    expect(await dead()).toBe(1);
  });

  it.each([
    [{ origin: ORIGIN }, 200],
    [{ origin: "https://public.test", "sec-fetch-site": "same-origin" }, 200],
    [{ origin: "http://proxy.test" }, 200],
    [{}, 403],
    [{ origin: "null" }, 403],
    [{ origin: "http://other.test" }, 403],
    [{ origin: "http://ops.test:8080" }, 403],
    [{ origin: "https://ops.test", "sec-fetch-site": "cross-site" }, 403],
    [{ origin: "http://blog.ops.test", "sec-fetch-site": "same-site" }, 403],
  ])("answers a drop that has %j with %i", async (headers, status) => {
    const { bus, dead } = await withDeadLetters(1);
    const { post } = mount(bus, { origins: ["http://proxy.test"] });
    expect((await post("api=drop&group=orders&asOf=20", headers)).status).toBe(status);
    expect(await dead()).toBe(status === 200 ? 0 : 1);
  });

  it("gives no data to another origin, though a link from one opens the page", async () => {
    const { get } = mount(newBus());
    const headers = { "sec-fetch-site": "cross-site" };
    expect((await get("api=state", { headers })).status).toBe(403);
    const page = await get("", { headers });
    expect(page.status).toBe(200);
    expect(page.headers.get("content-security-policy")).toMatch(/^default-src 'none'; script-src 'sha256-[^ ]+';/);
    expect(page.headers.get("content-security-policy")).not.toContain("unsafe");
  });
});

describe("dead letters", () => {
  it.each([
    ["api=drop&group=orders", 400],
    ["api=drop&group=orders&error=sold", 400],
    ["api=drop&group=orders&asOf=now", 400],
    ["api=drop&group=orders&key=&error=sold&asOf=20", 400],
    ["api=drop&group=orders&type=a*b&asOf=20", 400],
    ["api=drop&asOf=20", 400],
    ["api=drop&group=ordres&asOf=20", 404],
    ["api=constructor", 404],
  ])("drops nothing for %s", async (query, status) => {
    const { bus, dead } = await withDeadLetters(2);
    expect((await mount(bus).post(query)).status).toBe(status);
    expect(await dead()).toBe(2);
  });

  it("changes nothing on a GET", async () => {
    const { bus, dead } = await withDeadLetters(1);
    expect((await mount(bus).get("api=drop&group=orders&asOf=20")).status).toBe(405);
    expect(await dead()).toBe(1);
  });

  it("replays each once when two people ask together", async () => {
    const { bus, handled } = await withDeadLetters(20);
    const { post } = mount(bus);
    const responses = await Promise.all([0, 1].map(() => post("api=replay&group=orders&asOf=20")));
    expect(await Promise.all(responses.map((each) => each.json()))).toEqual([
      { count: 20, parked: { keys: 20, events: 0 } },
      { count: 0, parked: { keys: 0, events: 0 } },
    ]);
    await until(async () => (await bus.stats()).groups[0]?.backlog === 0);
    expect(handled).toHaveLength(20);
  });

  it("hides a password anywhere in a stack, and keeps the paths of scoped packages", async () => {
    const stackWith = (login: string) =>
      `Error: down\n    at run (file:///app/node_modules/@acme/db/index.js:1:2)\nCaused by: postgres://${login}@db`;
    const bus = newBus();
    const error = Object.assign(new PermanentError("down"), { stack: stackWith("app:hunter2") });
    bus.group("orders").on(Ticket, () => Promise.reject(error));
    await bus.start();
    await bus.publish(Ticket, { id: "t1" });
    await until(() => bus.deadLetters("orders").count());
    const shown = await mount(bus).read("api=letters&group=orders");
    for (const letters of [await bus.deadLetters("orders").list(), shown.letters])
      expect(letters[0].error.stack).toBe(stackWith("app:***"));
  });

  it.each(["drop", "replay"])("takes in a %s only what is left of the letters that it counted", async (action) => {
    const bus = newBus();
    bus.group("orders").on(Ticket, () => Promise.reject(new PermanentError("sold out")));
    await bus.start();
    const letters = bus.deadLetters("orders");
    const add = async (id: string, total: number) => {
      await bus.publish(Ticket, { id });
      await until(async () => (await letters.count()) === total);
    };
    const { read, post } = mount(bus);
    await add("gone", 1);
    await add("asked", 2);
    const { count, asOf } = await read("api=count&group=orders");
    await letters.drop({ key: "gone" });
    await add("late", 2);
    const [, late] = await letters.list();
    expect([count, await (await post(`api=${action}&group=orders&asOf=${asOf}`)).json()]).toEqual([
      2,
      { count: 1, parked: { keys: 1, events: 0 } },
    ]);
    expect((await letters.list())[0]).toEqual(late);
  });

  it("lists the start of large data, opens all of it, and hides a password in the error", async () => {
    const bus = newBus();
    bus.group("orders").on(Ticket, () => Promise.reject(new PermanentError("postgres://app:hunter2@db is down")));
    await bus.start();
    const data = { id: "t1", note: "x".repeat(500_000) };
    await bus.publish(Ticket, data);
    await until(() => bus.deadLetters("orders").count());
    const { read } = mount(bus);
    const page = await read("api=letters&group=orders");
    expect(JSON.stringify(page).length).toBeLessThan(10_000);
    expect(page.letters[0].event.data.clipped).toBe(true);
    const letter = await read(`api=letter&group=orders&id=${page.letters[0].id}`);
    expect(JSON.parse(letter.event.data.text)).toEqual(data);
    expect(letter.error.message).toBe("postgres://app:***@db is down");
    expect(JSON.stringify([page, letter])).not.toContain("hunter2");
  });
});

describe("load on the broker", () => {
  it("reads stats once for many tabs, and not at all for none", async () => {
    const { bus, seen } = watched(newBus());
    vi.useFakeTimers();
    const { read } = mount(bus);
    await vi.advanceTimersByTimeAsync(60_000);
    vi.useRealTimers();
    expect(seen.stats).toBe(0);
    await Promise.all(range(25).map(() => read("api=state")));
    const { at } = await read("api=state");
    expect(seen.stats).toBe(1);
    await until(async () => (await read("api=state")).at > at);
    expect(seen.stats).toBe(2);
  });

  it("does not hammer a broker that fails, and recovers", async () => {
    const { bus, seen } = watched(newBus());
    const { get } = mount(bus);
    seen.failure = new LanebusError("UNAVAILABLE", "The broker is away.");
    for (const _ of range(5)) expect((await get("api=state")).status).toBe(503);
    expect(seen.stats).toBe(1);
    seen.failure = undefined;
    await until(async () => (await get("api=state")).ok);
  });

  it("shares one tail between patterns, and ends it with the last reader", async () => {
    const real = newBus();
    const { bus, seen } = watched(real);
    const { get } = mount(bus);
    const closed = new AbortController();
    const tickets = batchesOf(await get("api=tail&pattern=ticket.*", { signal: closed.signal }));
    const orders = batchesOf(await get("api=tail&pattern=order.placed"));
    await Promise.all([tickets.next(), orders.next()]);
    await real.publish(Ticket, { id: "t1" });
    expect(await tickets.next()).toMatchObject({ events: [{ key: "t1" }] });
    closed.abort();
    await real.publish(defineEvent("order.placed"), 7);
    expect(await orders.next()).toMatchObject({ events: [{ data: { text: "7" } }] });
    expect(seen).toMatchObject({ tails: 1, openTails: 1 });
    await orders.cancel();
    await until(() => seen.openTails === 0);
    expect((await get("api=tail&pattern=a*b")).status).toBe(400);
    expect(seen.tails).toBe(1);
  });

  it("counts what a flood leaves out, and ends the stream when the bus stops", async () => {
    const bus = newBus();
    const tail = batchesOf(await mount(bus).get("api=tail"));
    await Promise.all(range(5000).map((index) => bus.publish(Ticket, { id: "t1", note: `${index}` })));
    let [shown, skipped, last] = [0, 0, ""];
    while (shown + skipped < 5000) {
      const batch = await tail.next();
      shown += batch.events.length;
      skipped += batch.skipped;
      last = batch.events.at(-1)?.data.text;
    }
    expect(shown + skipped).toBe(5000);
    expect(skipped).toBeGreaterThan(0);
    expect(last).toContain("4999");
    await bus.stop();
    expect(await tail.next()).toBeUndefined();
  });
});
