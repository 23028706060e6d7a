import type { VNode } from "preact";
import type { SagaKeyView } from "../../protocol.ts";
import { duration } from "../format.ts";
import { Block } from "./event-details.tsx";

export function Time({ time, now }: { time: string; now: number }): VNode {
  const left = Date.parse(time) - now;
  return (
    <>
      {time.replace(/\.\d+Z$/, "Z")}
      <small>{left < 0 ? `${duration(-left)} ago` : `in ${duration(left)}`}</small>
    </>
  );
}

export function SagaKey({ saga: { state, timers }, now }: { saga: SagaKeyView; now: number }): VNode {
  return (
    <>
      <div class="saga-state">
        <Block title="Saga state" excerpt={state} />
      </div>
      <table class="stacks">
        <thead>
          <tr>
            <th>Timer</th>
            <th>Due</th>
          </tr>
        </thead>
        <tbody>
          {timers.map((timer) => (
            <tr key={timer.name}>
              <td class="lead wraps">{timer.name}</td>
              <td data-label="Due">
                <Time time={timer.dueAt} now={now} />
              </td>
            </tr>
          ))}
          {timers.length === 0 && (
            <tr>
              <td class="muted" colSpan={2}>
                No timers
              </td>
            </tr>
          )}
        </tbody>
      </table>
    </>
  );
}
