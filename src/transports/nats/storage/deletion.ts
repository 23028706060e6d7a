import { ApiCode, tolerate } from "../client/errors.ts";
import type { Streams } from "./streams.ts";

/** A stream's consumers go with it. The state goes last, since it is what says that the namespace exists. */
export async function deleteStreams({ session, names }: Streams): Promise<void> {
  for (const kind of ["events", "delayed", "dead", "state"] as const) {
    await session.call(() => session.jsm.streams.delete(names.stream(kind))).catch(tolerate(ApiCode.streamNotFound));
  }
}
