import type { VNode } from "preact";
import { Heading, NoSuchGroup } from "../parts/basics.tsx";
import { ParkedNotice } from "../parts/parked.tsx";
import { StuckTable } from "../parts/stuck-table.tsx";
import { goTo } from "../route.ts";
import type { ViewProps } from "../use-live.ts";

export function StuckKeys({ state, params }: ViewProps): VNode {
  const chosen = state.groups.find(({ name }) => name === params.group);
  if (params.group && !chosen) return <NoSuchGroup name={params.group} />;
  const groups = chosen ? [chosen] : state.groups;
  return (
    <>
      <Heading
        title="Stuck keys"
        about="Keys that are not moving, longest first. Later events of a key wait behind it."
      >
        <select
          aria-label="Group"
          value={chosen?.name ?? ""}
          onChange={(event) => goTo("stuck", { group: event.currentTarget.value })}
        >
          <option value="">All groups</option>
          {state.groups.map(({ name }) => (
            <option key={name}>{name}</option>
          ))}
        </select>
      </Heading>
      <ParkedNotice groups={groups} />
      <section class="card">
        <StuckTable groups={groups} />
      </section>
    </>
  );
}
