import type { RabbitClock } from "./client/clock.ts";
import type { Session } from "./client/session.ts";
import type { UnackedBudget } from "./consume/unacked.ts";
import type { HeartbeatLease } from "./membership/lease.ts";
import type { CounterStore } from "./state/counters.ts";
import type { RabbitRegistry } from "./state/registry.ts";

/** A session, with the parts that all its groups and publishes share. */
export interface Services extends Session {
  readonly registry: RabbitRegistry;
  readonly clock: RabbitClock;
  readonly lease: HeartbeatLease;
  readonly counters: CounterStore;
  readonly unacked: UnackedBudget;
}
