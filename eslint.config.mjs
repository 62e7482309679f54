import tseslint from 'typescript-eslint';

const asText = 'Paths, hosts and rules come from cell code: show them as text, with <Visible>.';

export default tseslint.config(tseslint.configs.strictTypeChecked, {
  languageOptions: { parserOptions: { projectService: true } },
  rules: {
    curly: 'error',
    eqeqeq: 'error',
    '@typescript-eslint/no-confusing-void-expression': ['error', { ignoreArrowShorthand: true }],
    '@typescript-eslint/restrict-template-expressions': ['error', { allowNumber: true }],
    // Lumino's signals take a method and its receiver apart.
    '@typescript-eslint/unbound-method': 'off',
    'no-restricted-syntax': [
      'error',
      { selector: 'JSXAttribute[name.name="dangerouslySetInnerHTML"]', message: asText },
      { selector: 'MemberExpression[property.name=/HTML$/]', message: asText }
    ]
  }
});
