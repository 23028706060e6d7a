/** The campaign's saga, which numbers each key's steps and tells of each one. What it tells is all that is judged. */
import { type Bus, defineEvent, RetryableError, type SagaContext } from "../src/index.ts";
import { sleep } from "../src/support/time.ts";
import type { Step } from "./history.ts";
import { ACCOUNTS, isAccount } from "./traffic.ts";

export const SAGA = "tally";
const TIMER = "later";

/** What a step publishes. */
export interface Receipt {
  readonly key: number;
  /** The step's place among those of its key, from 1, by the saga's state. */
  readonly turn: number;
  /** By the history's clock. */
  readonly at: number;
  /** The step's event. A timer's step has none. */
  readonly step?: Step;
  /** The id of that event, or of the one that set the timer. */
  readonly cause: string | undefined;
}

export const Stepped = defineEvent<Receipt>("tally.stepped", { key: ({ key }) => key });

export const isForSaga = ({ key, flow }: Step): boolean => isAccount(key) && flow !== "unkeyed";

/** A number sets the key's timer. It is often 0, so that the key's next events find the timer on its way. */
export function timerChangeOf({ n }: Step): number | "clear" | undefined {
  if (n % 5 === 2) return "clear";
  return n % 5 === 0 || n % 7 === 0 ? (n % 3) * 300 : undefined;
}

export function defineSaga(bus: Bus, now: () => number): void {
  const count = (ctx: SagaContext<{ turn: number }>, about: Pick<Receipt, "step" | "cause">): Promise<unknown> => {
    ctx.state ??= { turn: 0 };
    return ctx.publish(Stepped, { key: Number(ctx.key), turn: ++ctx.state.turn, at: now(), ...about });
  };
  const saga = bus
    .saga<{ turn: number }>(SAGA, { concurrency: 64 })
    .onTimer(TIMER, (ctx) => count(ctx, { cause: ctx.causationId }));
  for (const event of ACCOUNTS.keyed) {
    saga.on(event, async ({ key, flow, n }, ctx) => {
      const step = { key, flow, n };
      const change = timerChangeOf(step);
      if (change === "clear") ctx.clearTimer(TIMER);
      else if (change !== undefined) ctx.setTimer(TIMER, change);
      await count(ctx, { step, cause: ctx.id });
      const lot = (key + n) % 50;
      if (lot < 2) await ctx.tx.query("SELECT 1");
      if (lot % 10 === 1) await sleep(200, ctx.signal);
      if (lot % 25 === 0 && ctx.attempt === 1) throw new RetryableError("Planned failure");
    });
  }
}
