import type { LanebusError } from "../../../errors.ts";
import type { ResolvedOptions } from "../options.ts";
import type { Names } from "../storage/names.ts";
import type { ConfirmPublisher } from "./confirm-publisher.ts";
import type { ManagedConnection } from "./managed-connection.ts";

/** What every part of the transport needs to reach its namespace. */
export interface Session {
  readonly names: Names;
  readonly options: ResolvedOptions;
  /** Consumes and declares. It never publishes, so no alarm blocks it. */
  readonly connection: ManagedConnection;
  readonly publisher: ConfirmPublisher;
  readonly closed: AbortSignal;
  report(error: LanebusError): void;
}
