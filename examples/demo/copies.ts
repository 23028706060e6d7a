import { fork } from "node:child_process";
import type { Transport } from "lanebus";
import type { GroupName } from "./events.ts";
import { createService, type Report } from "./service.ts";

const EXIT_TIME = 10_000;

export interface CopySettings {
  namespace: string;
  group: GroupName;
}

export type ChildMessage = Report | { kind: "ready" };

export interface Copy {
  readonly ready: Promise<void>;
  /** Takes the copy out in the middle of the run. */
  remove(): void;
  stop(): Promise<void>;
}

export interface Observer {
  /** False refuses it. */
  report(report: Report): boolean;
  died(error: Error): void;
}

/** A bus in this process. It is removed with a graceful stop. */
export function copyInProcess(transport: Transport, { namespace, group }: CopySettings, observer: Observer): Copy {
  const bus = createService(transport, namespace, group, async (report) => observer.report(report));
  return { ready: bus.start(), remove: () => void bus.stop(), stop: () => bus.stop() };
}

/** A process of its own. It is removed with SIGKILL. */
export function copyAsProcess(url: string, settings: CopySettings, observer: Observer): Copy {
  // The URL may hold a password, which an argument would show in the process list.
  const env = { ...process.env, DEMO_COPY: JSON.stringify({ ...settings, url }) };
  const child = fork(new URL("./child.ts", import.meta.url), { env });
  let dismissed = false;

  const exited = new Promise<void>((resolve) => {
    const end = (why: unknown): void => {
      if (!dismissed) observer.died(new Error(`A copy of ${settings.group} ended by itself (${why}).`));
      resolve();
    };
    child.once("error", end).once("exit", (code, signal) => end(signal ?? `exit code ${code}`));
  });

  const ready = new Promise<void>((resolve) => {
    child.on("message", (message: ChildMessage) => {
      if (message.kind === "ready") resolve();
      const accepted = message.kind === "ready" || observer.report(message);
      if (!dismissed) child.send(accepted, () => {});
    });
  });

  function remove(): void {
    dismissed = true;
    child.kill("SIGKILL");
  }

  async function stop(): Promise<void> {
    dismissed = true;
    if (child.connected) child.disconnect();
    const force = setTimeout(remove, EXIT_TIME);
    await exited;
    clearTimeout(force);
  }

  return { ready, remove, stop };
}
