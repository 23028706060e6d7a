import { ignore } from "../../support/async.ts";
import { dedupe } from "./dedupe.ts";
import { inbox } from "./inbox.ts";
import { outbox } from "./outbox.ts";
import { relaying } from "./relaying.ts";
import { StoreRig, type StoreUnderTest } from "./rig.ts";
import { sagas } from "./sagas.ts";
import { schedules } from "./schedules.ts";

export interface StoreConformanceCase {
  readonly name: string;
  /** Rejects if the store fails the case. Each run has a namespace of its own, and deletes it. */
  run(subject: StoreUnderTest): Promise<void>;
}

/** What every store must pass, under any test runner. */
export function storeConformanceCases(): StoreConformanceCase[] {
  return Object.entries({ ...outbox, ...relaying, ...inbox, ...sagas, ...dedupe, ...schedules }).map(
    ([name, check]) => ({
      name,
      async run(subject: StoreUnderTest): Promise<void> {
        const rig = new StoreRig(subject);
        await check(rig).catch(async (error: unknown) => {
          // The case's own failure says more than one of the cleaning.
          await rig.deleteNamespaces().catch(ignore);
          throw error;
        });
        await rig.deleteNamespaces();
      },
    }),
  );
}
