import { SERIALIZATION_FAILURE, sqlStateOf } from "../client/errors.ts";

/**
 * Under SERIALIZABLE, transactions conflict over index pages of lanebus's own tables, though they share no key. That is
 * no fault of an event's. One of the rivals commits, so running the others again gets somewhere.
 */
export class Conflicts {
  hasOccurred = false;

  /** For a statement of lanebus's own, or the commit. */
  async watch<T>(answer: PromiseLike<T>): Promise<T> {
    try {
      return await answer;
    } catch (error) {
      this.hasOccurred ||= sqlStateOf(error) === SERIALIZATION_FAILURE;
      throw error;
    }
  }
}
