import { LanebusError } from "../../../errors.ts";
import { unsupported } from "../../../port/errors.ts";
import { describe } from "../../../support/describe.ts";

export const NAME = "Event Store";

/** The server took the request, perhaps, and gave no answer in time. */
export class Unanswered extends LanebusError {
  constructor(request: string) {
    super("UNAVAILABLE", `Event Store did not answer ${request} in time. Check that it is running and reachable.`);
  }
}

/** The status text is often all that the server says. */
export function refusal(request: string, status: number, statusText: string): LanebusError {
  const answered = `Event Store answered ${request} with ${status} ${describe(statusText)}.`;
  if (status === 408) return new Unanswered(request);
  if (status === 401 || status === 403) {
    const remedy = `Check the user, the password and the user's rights: creating a subscription, and reading a stream that begins with "$", need an admin.`;
    return new LanebusError("ACCESS_DENIED", `${answered} ${remedy}`);
  }
  if (status === 410) {
    return new LanebusError("RESOURCE_LOST", `${answered} The stream was deleted for good. Consume another one.`);
  }
  if (status === 429 || status >= 500) return new LanebusError("UNAVAILABLE", `${answered} Check the server's log.`);
  const remedy =
    status < 400
      ? "Redirects are never followed. Give the URL of the server itself; in a cluster, the leader's."
      : "Check that the URL is that of an Event Store's HTTP port.";
  return new LanebusError("BROKER_REFUSED", `${answered} ${remedy}`);
}

export function sourceOnly(what: string): LanebusError {
  const remedy = `It only feeds groups that name a stream in "external". Give those groups this transport, and the bus a broker.`;
  return unsupported(NAME, what, remedy);
}

export function needsRecords(what: string): LanebusError {
  const remedy = `Start the server with --enable-atom-pub-over-http, and leave "records" of eventStore() on.`;
  return unsupported(NAME, `${what} without streams of its own`, remedy);
}
