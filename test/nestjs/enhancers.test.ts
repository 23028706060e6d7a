import {
  Catch,
  Controller,
  ForbiddenException,
  Inject,
  Injectable,
  Scope,
  SetMetadata,
  UseFilters,
  UseGuards,
  UseInterceptors,
  UsePipes,
} from "@nestjs/common";
import { APP_FILTER, APP_GUARD, APP_INTERCEPTOR, APP_PIPE, REQUEST, Reflector } from "@nestjs/core";
import { catchError, from, of, race, retry, tap } from "rxjs";
import { beforeEach, expect, it } from "vitest";
import { Group, On, OnBatch, UseGlobalEnhancers } from "../../src/nestjs/index.ts";
import { Billed, gate, Placed, startApp } from "./app.ts";

let steps = [];
beforeEach(() => {
  steps = [];
});

const ONCE = { retry: { attempts: 1 } };

@Injectable()
class Banned {
  constructor(readonly reflector: Reflector) {}

  canActivate(context) {
    const [{ id }, { group }] = context.getArgs();
    steps.push(`guard ${context.getType()} ${context.getClass().name}.${context.getHandler().name} ${group}`);
    return id !== this.reflector.get("banned", context.getHandler());
  }
}

class Around {
  intercept(_, next) {
    steps.push("before");
    return next.handle().pipe(tap({ complete: () => steps.push("after"), error: () => steps.push("failed") }));
  }
}

class Shout {
  transform(value, { type, metatype }) {
    steps.push(`pipe ${type} ${metatype?.name}`);
    return JSON.parse(JSON.stringify(value).replace(/:"\w+"/g, (text) => text.toUpperCase()));
  }
}

class OrderDto {}

it.each([
  ["singleton", Scope.DEFAULT],
  ["request-scoped", Scope.REQUEST],
])("runs guards, interceptors and pipes around a %s provider's handlers", async (_, scope) => {
  @Injectable({ scope })
  @Group("orders", ONCE)
  @UseInterceptors(Around)
  @UsePipes(Shout)
  class Orders {
    @SetMetadata("banned", "b")
    @On(Placed)
    @UseGuards(Banned)
    async placed(order: OrderDto, ctx) {
      steps.push(`handler ${order.id} ${ctx.key}`);
    }

    @OnBatch(Billed, { size: 1 })
    billed(bills: OrderDto[], batch) {
      steps.push(`batch ${bills[0].id} ${batch.events.length}`);
      throw new Error("no");
    }
  }
  const { bus, place } = await startApp({ providers: [Orders] });
  const guard = "guard lanebus Orders.placed orders";
  await place("a");
  expect(steps.splice(0)).toEqual([guard, "before", "pipe body OrderDto", "handler A a", "after"]);
  await place("b");
  expect(steps.splice(0)).toEqual([guard]);
  expect(bus.deadLettered()).toMatchObject([{ key: "b", error: expect.any(ForbiddenException) }]);
  await bus.publish(Billed, { id: "c" });
  await bus.settled();
  expect(steps).toEqual(["before", "pipe body Array", "batch C 1", "failed"]);
  expect(bus.deadLettered(Billed)).toMatchObject([{ error: { message: "no" } }]);
});

@Injectable({ scope: Scope.REQUEST })
class ScopedGuard {
  constructor(@Inject(REQUEST) readonly request) {
    steps.push("constructed");
  }

  canActivate() {
    return this.request.key === "a";
  }
}

it("constructs a request-scoped guard for each event", async () => {
  @Group("orders", ONCE)
  class Orders {
    @On(Placed)
    @UseGuards(ScopedGuard)
    placed() {}
  }
  const { bus, place } = await startApp({ providers: [Orders] });
  await place("a", "b");
  expect([bus.handled(), bus.deadLettered()]).toMatchObject([[{ key: "a" }], [{ key: "b" }]]);
});

it.each([
  ["singleton", Banned],
  ["request-scoped", ScopedGuard],
])("runs a %s guard on a controller's handler", async (_, guard) => {
  @Controller()
  @Group("orders", ONCE)
  class Orders {
    @SetMetadata("banned", "b")
    @On(Placed)
    @UseGuards(guard)
    placed() {}
  }
  const { bus, place } = await startApp({ controllers: [Orders] });
  await place("a", "b");
  expect([bus.handled(), bus.deadLettered()]).toMatchObject([[{ key: "a" }], [{ key: "b" }]]);
});

it("refuses a guard that Nest would pass over, since it has not constructed it", async () => {
  @Group("orders")
  class Orders {
    @On(Placed)
    @UseGuards(Banned)
    placed() {}
  }
  const providers = [{ provide: Orders, useFactory: () => new Orders() }];
  await expect(startApp({ providers })).rejects.toThrow("Orders.placed: Nest has not constructed Banned");
});

it.each([
  ["swallows", catchError(() => of("fine"))],
  ["retries", retry(1)],
])("commits nothing of a method that threw, though an interceptor %s its error", async (_, operator) => {
  @UseInterceptors({ intercept: (_, next) => next.handle().pipe(operator) })
  class Handlers {
    calls = 0;

    @On(Placed)
    async placed(_, { tx }) {
      await tx?.query("INSERT");
      if (++this.calls === 1) throw new Error("half done");
    }
  }
  @Group("inbox", { inbox: true, ...ONCE })
  class WithInbox extends Handlers {}
  @Group("plain", ONCE)
  class Without extends Handlers {}
  const { bus, place } = await startApp({ providers: [WithInbox, Without] });
  await place("a");
  expect(bus.queries()).toEqual([]);
  expect(bus.deadLettered()).toMatchObject([{ group: "inbox", error: { message: "half done" } }]);
  expect(bus.handled()).toMatchObject([{ group: "plain" }]);
});

it("starts no later event of a key while a method that its interceptor gave up on runs", async () => {
  const impatience = gate();
  @Group("orders")
  @UseInterceptors({ intercept: (_, next) => race(next.handle(), from(impatience.opened)) })
  class Orders {
    @On(Placed)
    async placed(_, { id }) {
      steps.push(id);
      impatience.open();
      await bus.clock.sleep(1000);
    }
  }
  const { bus } = await startApp({ providers: [Orders] });
  for (const id of ["first", "second"]) await bus.publish(Placed, { id: "a" }, { id });
  await bus.settled();
  expect([steps, bus.handled()]).toEqual([["first"], []]);
});

const GLOBALS = [
  { provide: APP_GUARD, useClass: ScopedGuard, scope: Scope.REQUEST },
  { provide: APP_GUARD, useValue: { canActivate: () => steps.push("guard") > 0 } },
  { provide: APP_INTERCEPTOR, useClass: Around },
  { provide: APP_PIPE, useClass: Shout },
];

class Plain {
  @On(Placed)
  placed({ id }) {
    steps.push(id);
  }
}

it("leaves the global enhancers out", async () => {
  @Group("orders")
  class Orders extends Plain {}
  const { place } = await startApp({ providers: [Orders, ...GLOBALS] });
  await place("b");
  expect(steps).toEqual(["b"]);
});

it("runs the global enhancers, scoped ones too, for a provider that asks for them", async () => {
  @Group("orders", ONCE)
  @UseGlobalEnhancers()
  class Orders extends Plain {}
  const { bus, place } = await startApp({ providers: [Orders, ...GLOBALS] });
  await place("a");
  expect(steps).toEqual(["constructed", "guard", "before", "pipe body Object", "A", "after"]);
  await place("b");
  expect(bus.deadLettered()).toMatchObject([{ key: "b" }]);
});

it("lets no exception filter turn a failure into an ack", async () => {
  @Catch()
  class Swallow {
    catch() {
      return "fine";
    }
  }
  @Group("orders", ONCE)
  @UseGlobalEnhancers()
  @UseFilters(Swallow)
  class Orders {
    @On(Placed)
    placed() {
      throw new Error("no");
    }
  }
  const { bus, place } = await startApp({ providers: [Orders, { provide: APP_FILTER, useClass: Swallow }] });
  await place("a");
  expect([bus.handled(), bus.deadLettered()]).toMatchObject([[], [{ key: "a" }]]);
});
