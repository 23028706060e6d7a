import type { StandardSchemaV1 } from "@standard-schema/spec";
import type { Failure, Filter } from "../consume/handler.ts";
import { aSchema } from "../event/define.ts";
import { checkName, timerNameOf } from "../event/names.ts";
import type { HandlerTransaction, OrmAdapter } from "../port/store.ts";
import type { SagaContext } from "../saga/draft.ts";
import type { Awaitable } from "../support/async.ts";
import { checkOptions, type Rules } from "../support/options.ts";
import { checkGroupOptions, GROUP_RULES, type GroupOptions } from "./group-options.ts";

/** The others would take a key's events out of its one lane, or the ack away from the commit. */
const OF_A_GROUP = [
  "concurrency",
  "retry",
  "timeout",
  "filter",
  "ttl",
  "from",
  "parkKeys",
  "rateLimit",
  "breaker",
  "hooks",
] as const;

export interface SagaOptions<State = unknown, Tx = HandlerTransaction>
  extends Pick<GroupOptions, (typeof OF_A_GROUP)[number]> {
  /** Checks the state whenever it is saved or read. */
  schema?: StandardSchemaV1;
  /** Takes what failed for good or expired, as a step of its own. If it throws, the event is a dead letter. */
  fallback?(data: unknown, ctx: SagaContext<State, unknown, Tx> & { readonly failure: Failure }): Awaitable<unknown>;
  /** Gives every step a transaction of its own, so that `ctx.tx` is a whole pg client, or an ORM's. Default false. */
  inbox?: boolean | OrmAdapter<Tx>;
}

const RULES = {
  schema: aSchema,
  ...Object.fromEntries(
    [...OF_A_GROUP, "fallback" as const, "inbox" as const].map((name) => [name, GROUP_RULES[name]]),
  ),
} as Rules<SagaOptions>;

/** Checks a saga's options, and gives those of its group. */
export function groupOptionsOf(name: string, options: SagaOptions): GroupOptions {
  checkName("group name", name);
  checkOptions(`saga("${name}")`, options, RULES);
  const { schema: _, filter, ...rest } = options;
  const passTimers: Filter | undefined = filter && ((event) => timerNameOf(event.type) !== undefined || filter(event));
  const group = { ...rest, filter: passTimers } as GroupOptions;
  checkGroupOptions(name, group);
  return group;
}
