import type { Entry, QueueInterest, QueueReader } from "../../../port/driver.ts";
import type { Claim, Delivery, FetchLimit, History } from "../../../port/transport.ts";
import { Reopening } from "../../reopening.ts";
import { BaseClaim, type ClaimSetup } from "./base-claim.ts";

/** Entries that do not match cost no handler, so a read that met only those asks for more the next time. */
const LARGEST_SKIPPING_READ = 256;

interface QueueSetup extends ClaimSetup {
  open(): Promise<QueueReader>;
  interest(): QueueInterest | undefined;
}

/** This instance's share of a queue that instances compete for. */
export class QueueClaim extends BaseClaim implements Claim {
  readonly exclusive = false;
  readonly partition = undefined;
  readonly #matches: ClaimSetup["matches"];
  readonly #interest: QueueSetup["interest"];
  readonly #readers: Reopening<QueueReader>;
  /** Filtering costs the broker a little, which a group that hears everything need not pay. */
  #hasSkipped = false;

  constructor(setup: QueueSetup) {
    super(setup);
    this.#matches = setup.matches;
    this.#interest = setup.interest;
    // Skipped entries that went back would count as the group's backlog until an instance read them again.
    const skips = (entry: Entry): boolean => this.held() && !setup.matches(entry);
    const close = (reader: QueueReader): Promise<void> => reader.close(skips);
    this.#readers = new Reopening(setup.open, this.draining, setup.faults, close);
  }

  async read(limit: FetchLimit): Promise<readonly Delivery[]> {
    const matched: Entry[] = [];
    for (let skipped = 0; matched.length === 0; ) {
      const events = Math.max(limit.events, Math.min(skipped >> 3, LARGEST_SKIPPING_READ));
      const entries = await this.#readers.use((reader) =>
        reader.read({ events, bytes: limit.bytes }, this.#hasSkipped ? this.#interest() : undefined),
      );
      if (!entries || !this.mayRead) break;
      for (const entry of entries) {
        if (this.#matches(entry)) matched.push(entry);
        else this.ack(entry);
      }
      this.#hasSkipped ||= matched.length < entries.length;
      skipped = entries.length === events ? skipped + events : 0;
    }
    return matched;
  }

  /** While no reader is open the ack is dropped, and the entry comes again. */
  ack(delivery: Delivery): void {
    this.#readers.reader?.ack(delivery as Entry);
  }

  history(delivery: Delivery): History | undefined {
    const crashes = this.#readers.reader?.redeliveries(delivery as Entry);
    return crashes ? { attempts: 0, crashes } : undefined;
  }

  recordAttempts(): void {}

  close(): Promise<void> {
    return this.#readers.close();
  }
}
