import './controls.css';
import './notebook.css';
import './panel.css';
import './undo.css';
