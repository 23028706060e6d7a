import assert from "node:assert/strict";
import type { Transport } from "../../index.ts";
import { ignore } from "../../support/async.ts";
import { administration, noRetention, retention } from "./administration.ts";
import { deadLetters } from "./dead-letters.ts";
import { delivery } from "./delivery.ts";
import { flow } from "./flow.ts";
import { hearing } from "./hearing.ts";
import { isolation } from "./isolation.ts";
import { namespaces } from "./namespaces.ts";
import { operations } from "./operations.ts";
import { order } from "./order.ts";
import { parking } from "./parking.ts";
import { noResetToPast, resetToNow, resetToPast } from "./reset.ts";
import { revisions } from "./revisions.ts";
import { type Cases, Keyed, Rig } from "./rig.ts";

export interface ConformanceCase {
  readonly name: string;
  /** Rejects if the transport fails the case. Each run has a namespace of its own, and deletes it; allow it two minutes. */
  run(transport: Transport): Promise<void>;
}

export interface Abilities {
  /** Whether the broker keeps settled events, as every log does. */
  readonly retains: boolean;
  /** False for a driver without `CompetingQueues`. */
  readonly queues?: boolean;
  /** False for a driver without `Delays`. */
  readonly delays?: boolean;
}

const NEED_QUEUES = [
  "a reset moves a group with ordered: false",
  "unkeyed events go to whichever instance is free",
  "a failed unkeyed event may be retried by another instance",
  "with ordered: false, instances share one key's events",
  "a rate-limited instance keeps to its limit, and leaves events with no key to the others",
  "safe options may change under a backlog, and unsafe ones are refused",
];

const NEED_DELAYS = [
  "a failed unkeyed event may be retried by another instance",
  "a delayed event comes no sooner than asked, and joins its key's order when due",
  "a delayed event outlives its publisher",
  "an event expires by how long it has been due",
  "deleteGroup removes the events that were sent to the group with a delay",
];

const noQueues: Cases = {
  async "ordered: false is refused"(rig) {
    const started = rig.instance((bus) => bus.group("g", { ordered: false }).on(Keyed, () => {}));
    await assert.rejects(started, { code: "UNSUPPORTED" });
  },
};

const noDelays: Cases = {
  async "a delay is refused"(rig) {
    await assert.rejects(rig.bus().publish(Keyed, { key: "k", n: 1 }, { delay: 10 }), { code: "UNSUPPORTED" });
  },
};

/** What a transport with these abilities must pass, under any test runner. What it lacks, it must refuse. */
export function conformanceCases({ retains, queues = true, delays = true }: Abilities): ConformanceCase[] {
  const cases: Cases = {
    ...delivery,
    ...order,
    ...hearing,
    ...flow,
    ...deadLetters,
    ...parking,
    ...revisions,
    ...isolation,
    ...administration,
    ...operations,
    ...namespaces,
    ...resetToNow,
    ...(retains ? { ...retention, ...resetToPast } : { ...noRetention, ...noResetToPast }),
    ...(queues ? {} : noQueues),
    ...(delays ? {} : noDelays),
  };
  for (const name of [...(queues ? [] : NEED_QUEUES), ...(delays ? [] : NEED_DELAYS)]) delete cases[name];
  return Object.entries(cases).map(([name, check]) => ({
    name,
    async run(transport: Transport): Promise<void> {
      const rig = new Rig(transport);
      await check(rig).catch(async (error: unknown) => {
        // The case's own failure says more than one of the cleaning.
        await rig.deleteNamespaces().catch(ignore);
        throw error;
      });
      await rig.deleteNamespaces();
    },
  }));
}
