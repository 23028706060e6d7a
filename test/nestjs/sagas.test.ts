import { type CanActivate, Injectable, Scope, UseGuards, UsePipes } from "@nestjs/common";
import { expect, it } from "vitest";
import type { Bus, SagaContext } from "../../src/index.ts";
import { Group, InjectBus, On, OnBatch, OnTimer, Saga, Schedule } from "../../src/nestjs/index.ts";
import { Billed, Placed, startApp } from "./app.ts";

const HOUR = 3_600_000;

it.each([Scope.DEFAULT, Scope.REQUEST])("runs a saga's steps and timers, with guards, in scope %s", async (scope) => {
  const seen: string[] = [];
  const guard: CanActivate = { canActivate: (context) => seen.push(context.getHandler().name) > 0 };

  @Injectable({ scope })
  @Saga("checkout", () => ({ retry: { delay: 1 } }))
  @UseGuards(guard)
  @UsePipes({ transform: ({ id }) => ({ id: id.toUpperCase() }) })
  class Checkout {
    constructor(@InjectBus() readonly bus: Bus) {}

    @On(Placed)
    placed({ id }: { id: string }, ctx: SagaContext<string>) {
      ctx.state = id;
      ctx.setTimer("bill", HOUR);
    }

    @OnTimer("bill")
    async bill(ctx: SagaContext<string>) {
      await this.bus.publish(Billed, { id: `${ctx.state} ${ctx.attempt}` }, { tx: ctx.tx });
      ctx.state = undefined;
      if (ctx.attempt === 1) throw new Error("undo");
    }
  }

  const { bus, place } = await startApp({ providers: [Checkout] });
  await place("a");
  expect((await bus.inspect("checkout", "a"))?.state).toBe("A");
  await bus.clock.advance(2 * HOUR);
  expect(bus.published(Billed)).toMatchObject([{ data: { id: "A 2" }, correlationId: "a" }]);
  expect([seen, await bus.inspect("checkout", "a")]).toEqual([["placed", "bill", "bill"], undefined]);
});

it.each([
  [true, 2],
  [["bills"], 2],
  [[], 0],
  [false, 0],
])("runs a schedule by consume: %j", async (consume, count) => {
  @Injectable()
  class Bills {
    readonly id = "hourly";

    @Schedule("bills", { cron: "0 * * * *" }, Billed)
    due(_: Date) {
      return { id: this.id };
    }
  }

  const { bus } = await startApp({ providers: [Bills] }, { consume });
  await bus.clock.advance(2 * HOUR);
  expect(bus.published(Billed).map(({ data }) => data.id)).toEqual(Array(count).fill("hourly"));
});

it("names the method whose decorator does not fit", async () => {
  @Group("g")
  class Plain {
    @OnTimer("t")
    timer() {}
  }
  @Saga("g")
  class Batched {
    @OnBatch(Placed)
    batch() {}
  }
  class Bad {
    @Schedule("s", { cron: "soon" }, Billed)
    due() {
      return { id: "" };
    }
  }

  await expect(startApp({ providers: [Plain] })).rejects.toThrow("Plain.timer: @OnTimer needs @Saga");
  await expect(startApp({ providers: [Batched] })).rejects.toThrow("Batched.batch: A saga takes one event at a time");
  await expect(startApp({ providers: [Plain, Batched] })).rejects.toThrow('"g" is both a group and a saga');
  await expect(startApp({ providers: [Bad] })).rejects.toThrow('Bad.due: Schedule "s" cannot run at "soon"');
});
