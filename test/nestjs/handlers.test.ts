import { Controller, Inject, Injectable, Module, Scope } from "@nestjs/common";
import { REQUEST } from "@nestjs/core";
import { describe, expect, it } from "vitest";
import { defineEvent } from "../../src/index.ts";
import { Group, InjectBus, On, OnBatch } from "../../src/nestjs/index.ts";
import { Billed, gate, Placed, startApp } from "./app.ts";

it("runs on the version of Nest that its project names", async ({ task }) => {
  const { version } = await import("@nestjs/core/package.json");
  expect(`nest-${version.split(".")[0]}`).toBe(task.file.projectName);
});

describe("discovery", () => {
  it("gives handlers their data and context, by definition, by pattern and in batches", async () => {
    @Group("orders", { retry: { delay: () => 1000 } })
    class Orders {
      seen = [];

      @On(Placed)
      placed({ id }, { attempt }) {
        this.seen.push(`${id} attempt ${attempt}`);
        if (attempt === 1) throw new Error("busy");
      }

      @OnBatch("bill.*", { size: 2 })
      billed(bills, { group }) {
        this.seen.push(`${bills.map(({ id }) => id)} in ${group}`);
      }
    }
    const { app, bus, place } = await startApp({ providers: [Orders] });
    await place("a");
    await bus.clock.advance(1000);
    await Promise.all(["b", "c"].map((id) => bus.publish(Billed, { id })));
    await bus.settled();
    expect(app.get(Orders).seen).toEqual(["a attempt 1", "a attempt 2", "b,c in orders"]);
  });

  it("gathers a group from providers and controllers of any module, however they are provided", async () => {
    @Group("orders")
    class Base {
      @On("a")
      @On("b")
      both() {}
    }
    class Derived extends Base {}
    @Controller()
    @Group("orders", { concurrency: 1 })
    class Routes {
      @On("c")
      one() {}
    }
    @Group("audit")
    class Made {
      @On("*")
      all() {}
    }
    const made = new Made();
    @Module({
      providers: [
        { provide: "derived", useClass: Derived },
        { provide: "alias", useExisting: "derived" },
        { provide: "made", useFactory: () => made },
        { provide: "same", useValue: made },
        { provide: "nothing", useValue: null },
      ],
    })
    class Feature {}
    const { bus } = await startApp({ imports: [Feature], controllers: [Routes] });
    const groups = bus.describe().groups.map(({ name, handlers }) => [name, handlers.map((h) => h.pattern).sort()]);
    expect(Object.fromEntries(groups)).toEqual({ orders: ["a", "b", "c"], audit: ["*"] });
  });

  it("takes options that need providers", async () => {
    const Changed = defineEvent<{ version: number }>("changed", { key: () => "k", version: (data) => data.version });
    class Versions {
      current = 4;
      failed = [];
    }
    @Module({ providers: [Versions] })
    class Elsewhere {}
    @Group("orders", (get) => ({ retry: { attempts: 1 }, fallback: (data) => get(Versions).failed.push(data) }))
    class Orders {
      @On(Changed, (get) => ({ firstVersion: 1, currentVersion: () => get(Versions).current }))
      changed() {
        throw new Error("no");
      }
    }
    const { app, bus } = await startApp({ imports: [Elsewhere], providers: [Orders] });
    for (const version of [4, 5]) await bus.publish(Changed, { version });
    await bus.settled();
    expect(app.get(Versions).failed).toEqual([{ version: 5 }]);
  });

  it("refuses declarations that would handle nothing, or that disagree", async () => {
    class Stray {
      @On(Placed)
      placed() {}
    }
    @Group("orders")
    class Empty {}
    @Group("orders", { concurrency: 1 })
    class First extends Stray {}
    @Group("orders", { concurrency: 2 })
    class Second {
      @On(Billed)
      billed() {}
    }
    await expect(startApp({ providers: [Stray] })).rejects.toThrow("Stray has event handlers, but no group");
    await expect(startApp({ providers: [Empty] })).rejects.toThrow("Empty has @Group, but no method");
    await expect(startApp({ providers: [First, Second] })).rejects.toThrow("First and Second both give options");
    expect(() => Group("")).toThrow(/group name/);
  });

  it("names the class and the method of a mistake", async () => {
    @Group("orders")
    class Orders {
      @On(Placed)
      placed() {}
    }
    class Again extends Orders {}
    @Module({ providers: [Orders] })
    class Feature {}
    await expect(startApp({ providers: [Orders, Again] })).rejects.toThrow(/^Again.placed: .* has a handler for/);
    await expect(startApp({ imports: [Feature], providers: [Orders] })).rejects.toThrow(
      /Orders is provided twice, by \w+ and by Feature/,
    );
  });
});

describe("scopes", () => {
  @Injectable({ scope: Scope.REQUEST })
  class Tenant {
    constructor(@Inject(REQUEST) readonly request) {}
  }

  it("gives each attempt its own request-scoped providers, whose REQUEST is the context", async () => {
    const seen = [];
    const both = gate();
    @Injectable()
    class Books {
      constructor(readonly tenant: Tenant) {}
    }
    @Group("orders")
    class Orders {
      constructor(
        readonly tenant: Tenant,
        readonly books: Books,
      ) {}

      @On(Placed)
      async placed({ id }, ctx) {
        await (id === "a" ? both.opened : both.open());
        seen.push([id, this.tenant.request === ctx, this.books.tenant === this.tenant]);
      }

      @OnBatch(Billed, { size: 1 })
      billed([{ id }], batch) {
        seen.push([id, this.tenant.request === batch, this.books.tenant === this.tenant]);
      }
    }
    const { bus, place } = await startApp({ providers: [Orders, Books, Tenant] });
    await bus.publish(Billed, { id: "c" });
    await place("a", "b");
    expect(seen.sort()).toEqual(["a", "b", "c"].map((id) => [id, true, true]));
  });

  it.each(["transient", "factory"])("constructs a %s provider for each attempt", async (kind) => {
    const seen = [];
    @Injectable({ scope: Scope.TRANSIENT })
    @Group("orders")
    class Orders {
      calls = 0;

      @On(Placed)
      placed() {
        seen.push(++this.calls);
      }
    }
    const made = { provide: Orders, scope: Scope.REQUEST, useFactory: () => new Orders() };
    const { place } = await startApp({ providers: [kind === "factory" ? made : Orders] });
    await place("a", "b");
    expect(seen).toEqual([1, 1]);
  });
});

describe("the injected bus", () => {
  @Injectable()
  class Billing {
    constructor(@InjectBus() readonly bus) {}
  }

  it("carries on the correlation of whichever handler calls it, and of none outside", async () => {
    const both = gate();
    @Group("orders")
    class Orders {
      constructor(readonly billing: Billing) {}

      @On(Placed)
      async placed({ id }) {
        await (id === "a" ? both.opened : both.open());
        if (id === "a") await this.billing.bus.publish(Billed, { id });
        else await this.billing.bus.send("orders", Billed, { id }, { ttl: 1000 });
      }

      @On(Billed)
      billed() {}
    }
    const { app, bus, place } = await startApp({ providers: [Orders, Billing] });
    await bus.publish(Placed, { id: "a" }, { id: "a", correlationId: "request-1" });
    await place("b");
    await app.get(Billing).bus.publish(Billed, { id: "c" }, { id: "own" });
    expect(bus.published(Billed).sort((x, y) => x.data.id.localeCompare(y.data.id))).toMatchObject([
      { correlationId: "request-1", causationId: "a" },
      { correlationId: "b", causationId: "b", ttl: 1000 },
      { correlationId: "own", causationId: undefined },
    ]);
  });

  it("joins an inbox's transaction only when it is given it", async () => {
    @Group("orders", { inbox: true, retry: { attempts: 1 } })
    class Orders {
      @InjectBus() bus;

      @On(Placed)
      async placed({ id }, { tx }) {
        await this.bus.publish(Billed, { id: `${id} with tx` }, { tx });
        await this.bus.publish(Billed, { id: `${id} without` });
        if (id === "b") throw new Error("rolled back");
      }
    }
    const { bus, place } = await startApp({ providers: [Orders] });
    await place("a", "b");
    const published = bus.published(Billed).map(({ data, causationId }) => `${data.id}, from ${causationId}`);
    expect(published.sort()).toEqual(["a with tx, from a", "a without, from a", "b without, from b"]);
  });
});
