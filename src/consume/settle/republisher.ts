import { routableType } from "../../event/names.ts";
import { asBrokerError } from "../../port/errors.ts";
import type { Connection } from "../../port/transport.ts";
import { newToken } from "../../support/token.ts";
import type { Failure } from "../handler.ts";
import { writeNote } from "../note.ts";
import type { Job } from "../schedule/job.ts";
import type { ConsumerSettings } from "../settings.ts";
import { writeLetterNote } from "./dead-letter.ts";

/** Moves an event to another place on the broker. The copy is stored first, and only then is the original acked. */
export class Republisher {
  readonly #settings: ConsumerSettings;
  readonly #connection: Connection;

  constructor(settings: ConsumerSettings, connection: Connection) {
    this.#settings = settings;
    this.#connection = connection;
  }

  /** Sends the job to the tail of its route, for this group alone. False if the broker would not take it. */
  async requeue(job: Job, delay: number): Promise<boolean> {
    const copy = {
      type: routableType(job.event.type),
      body: job.delivery.body,
      partition: job.route.claim.partition,
      to: this.#settings.group,
      delay: delay > 0 ? delay : undefined,
      note: writeNote(job.noteForCopy(this.#connection.now())),
      token: newToken(),
    };
    const [error] = await this.#connection.append([copy]).catch((thrown: unknown) => [thrown]);
    if (!error) job.ack();
    return !error;
  }

  /** False if the broker would not take the dead letter. With a token that `parks` the key, the caller acks. */
  async deadLetter(job: Job, failure: Failure, parks: string | undefined): Promise<boolean> {
    const { group, reporter } = this.#settings;
    try {
      const note = writeLetterNote(job, failure, this.#connection.now(), parks);
      await this.#connection.deadLetters(group).add(job.delivery.body, note, job.delivery);
    } catch (error) {
      if (!this.#connection.problem()) reporter.report("warn", asBrokerError(error), job.event);
      return false;
    }
    if (parks === undefined) job.ack();
    return true;
  }
}
