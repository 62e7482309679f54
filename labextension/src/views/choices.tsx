import { UUID } from '@lumino/coreutils';
import * as React from 'react';

import { Denial } from '../model/protocol';
import { Risk } from './risk';
import { Literal, Visible } from './text';

/** The ways to allow a denial, and what the chosen one would let code do. */
export function Choices(props: {
  denial: Denial;
  chosen: number;
  choose: (index: number) => void;
}): React.JSX.Element {
  const { denial, chosen, choose } = props;
  const [group] = React.useState(() => UUID.uuid4()); // Each output is a React root of its own.
  const offers = [...denial.choices.entries()].filter(([, choice]) => choice.rules.length);
  const choice = denial.choices[chosen];
  return (
    <>
      <div className="pysb-choices" role="radiogroup" aria-label="What to allow">
        {offers.map(([index, { label, rules }]) => (
          <label key={index} className="pysb-choice" data-chosen={index === chosen}>
            <input
              type="radio"
              name={group}
              checked={index === chosen}
              onChange={() => choose(index)}
            />
            <span>
              <Visible text={label} /> {index === chosen && <Rules rules={rules} />}
            </span>
          </label>
        ))}
      </div>
      {choice && <Risk denial={denial} choice={choice} />}
    </>
  );
}

export function Rules({ rules }: { rules: string[] }): React.JSX.Element {
  return (
    <>
      {rules.map(rule => (
        <span key={rule} className="pysb-rule">
          <Literal text={rule} />
        </span>
      ))}
    </>
  );
}
